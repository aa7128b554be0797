"""Prediction quality: losses, multi-step rollout error and decoded rollouts."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd

from rayprh import tables
from rayprh.analysis.run_analysis import CellAnalysis
from rayprh.analysis.run_data import CellData
from rayprh.analysis.statistics import estimate_mean
from rayprh.report.charts import CurveChart
from rayprh.report.items import Gallery, ImageGroup, NumberColumn, Plot, Section, build_table
from rayprh.tables import Row

_FRAME_KINDS = ("real", "reconstructed", "predicted")


def _iterate_final_losses(data: CellData) -> Iterator[Row]:
    for env in data.envs:
        for model in data.sweep.trained_model_names:
            rows, seed_count = data.get_final_losses(env, model), len(data.sweep.get_seeds(env))
            yield {"env": env, "model": model, "epoch": data.sweep.train.epochs, "seeds": len(rows)} | {
                **rows[["train_loss", "val_loss", "copy_loss", "relative_loss"]].mean(),
                "device": ", ".join(rows["device"].dropna().unique()),
                "status": data.describe_status(tables.TRAINING, len(rows), seed_count, env=env, model=model),
            }


def _get_loss_curves(data: CellData) -> pd.DataFrame:
    rows = data.training[(data.training["seed"] == data.first_seed) & (data.training["epoch"] > 0)]
    rows = rows[["env", "model", "seed", "epoch", "train_loss", "val_loss", "copy_loss", "relative_loss"]]
    rows = rows.rename(columns={"relative_loss": "value"}).dropna(subset="value")
    return rows.sort_values("env", key=lambda envs: envs.map(data.envs.index), kind="stable")


def _iterate_rollout_errors(data: CellData) -> Iterator[Row]:
    errors = data.get_table(tables.ROLLOUT_ERRORS).dropna(subset="relative_error")
    for env in data.envs:
        env_rows = errors[(errors["env"] == env) & errors["seed"].isin(data.sweep.get_seeds(env))]
        for (model, step), rows in env_rows.groupby(["model", "step"]):
            effect = estimate_mean(rows["relative_error"]).clip(0, np.inf)
            yield {"env": env, "model": model, "step": step, "seeds": len(rows)} | effect._asdict()


def _iterate_decoded_rollouts(data: CellData) -> Iterator[ImageGroup]:
    frames = data.get_table(tables.DECODED_ROLLOUTS)
    groups = dict(iter(frames[frames["seed"] == data.first_seed].groupby(["env", "model"])))
    for env, model in filter(groups.__contains__, product(data.envs, data.model_names)):
        rows = []
        for _, example in groups[env, model].groupby("example"):
            for kind in _FRAME_KINDS:
                kind_frames, has_captions = example[example["kind"] == kind], kind == _FRAME_KINDS[-1]
                rows.append(
                    (kind, [(f"step {row.step}" * has_captions, row.png) for row in kind_frames.itertuples()])
                )
        yield ImageGroup(f"{env}, {model}", "image/png", rows)


def build_section(analysis: CellAnalysis) -> Section:
    """Return the prediction results of one cell, which need no simulator."""
    data = analysis.data
    training_jobs = data.find_incomplete_jobs(tables.TRAINING)
    items = [
        build_table(
            "training",
            "Losses at the final epoch",
            "Means over seeds, beside the loss of the copy baseline (copy).",
            _iterate_final_losses(data),
            {
                "Environment": "env",
                "Model": "model",
                "Seeds": "seeds",
                "Training": NumberColumn("train_loss", ".3g"),
                "Validation": NumberColumn("val_loss", ".3g"),
                "Copy": NumberColumn("copy_loss", ".3g"),
                "Relative loss": NumberColumn("relative_loss"),
                "Incomplete": "status",
            },
            incomplete_jobs=training_jobs,
            is_collapsed=len(data.simulated_envs) > 1,
        ),
        Plot(
            "validation_loss",
            "Validation loss by epoch",
            "The first seed's relative loss.",
            _get_loss_curves(data),
            CurveChart(x="epoch", x_label="epoch", y_label="relative loss", shares_y_scale=False),
            incomplete_jobs=training_jobs,
        ),
        Plot(
            "rollout_error",
            "Multi-step rollout error",
            "The squared error of predicted features on held-out episodes, over that of predicting that "
            "nothing changes. Each encoder has its own feature space, so errors compare only roughly "
            "across encoders. Intervals are over seeds.",
            pd.DataFrame(_iterate_rollout_errors(data)),
            CurveChart(x="step", x_label="rollout step", y_label="relative error", shares_y_scale=False),
            incomplete_jobs=data.find_incomplete_jobs(tables.ROLLOUT_ERRORS),
        ),
        Gallery(
            "decoded_rollouts",
            "Decoded rollouts",
            "Held-out frames (real), a decoder's output for their features (reconstructed), and its output "
            "for the features that the model predicts from step 0 and the actions (predicted). The "
            "reconstruction bounds the image quality of a prediction.",
            pd.DataFrame(),
            list(_iterate_decoded_rollouts(data)),
        ),
    ]
    return Section("prediction", "Prediction", [], items)
