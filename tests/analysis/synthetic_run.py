"""A run directory for any sweep, with results that the test defines, written through the table schemas."""

import io
import json
from collections import defaultdict
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from analysis.synthetic_alignment import (
    build_side_columns,
    converge_vits,
    generate_alignment_rows,
    list_comparisons,
)
from PIL import Image

from rayprh.analysis.run_analysis import CellAnalysis
from rayprh.analysis.run_data import CellData, IncompleteJob, conform_table
from rayprh.config import Sweep
from rayprh.config.builtin_encoders import parse_encoder
from rayprh.tables import SCHEMAS

SUCCESS_RATES = {"random": 0.05, "no-op": 0, "proprio": 0.4, "oracle": 0.95, "resnet18": 0.3, "mae": 0.6}
INTERCHANGE_SCORES = {"trained": 0.7, "untrained": 0.3, "shuffled_actions": 0.3, "raw_action": 0.1}


def create_sweep(**overrides):
    settings = {
        "name": "synthetic",
        "worlds": {"wall": {}},
        "encoders": ["dinov2-s", "siglip", "resnet18"],
        "train": {"epochs": 3, "later_epochs": [5]},
        "align": {"other_anchors": ["siglip"]},
        "stitch": {
            "pairs": [{"front": "dinov2-s", "back": "siglip"}],
            "depths": [1, 3],
            "widths": [8, 16],
            "seeds": 3,
        },
    }
    return Sweep.model_validate(settings | overrides)


def encode_image(image_format, color):
    Image.new("RGB", (64, 64), color).save(file := io.BytesIO(), image_format)
    return file.getvalue()


@cache
def get_empty_frame(table_name):
    return conform_table(pd.DataFrame(), SCHEMAS[table_name])


def write_run_directory(directory, record, rows_by_table):
    (data_directory := directory / "data").mkdir(parents=True, exist_ok=True)
    for name, schema in SCHEMAS.items():
        (path := data_directory / schema.file_name).unlink(missing_ok=True)
        if rows := rows_by_table.get(name):
            assert {column for row in rows for column in row} <= {*schema.columns, "cell"}, name
            path.parent.mkdir(exist_ok=True)
            pq.write_table(schema.build_table(rows), path)
    (data_directory / "run.json").write_text(json.dumps(record))
    return directory


def write_grid_directory(directory, cells, extra_rows=()):
    """`cells` is a list of (axes, SyntheticRun) pairs."""
    rows_by_table = defaultdict(list, extra_rows)
    for index, (_, run) in enumerate(cells):
        for name, rows in run.tables.items():
            rows_by_table[name] += [row | {"cell": index} for row in rows]
    record = {
        "format": 1,
        "sweep": cells[0][1].record["sweep"],
        "cells": [run.record | {"axes": axes} for axes, run in cells],
        "holes": [
            job | {"cells": [index]} for index, (_, run) in enumerate(cells) for job in run.record["holes"]
        ],
    }
    return write_run_directory(directory, record, rows_by_table)


class SyntheticRun:
    """Each `add_` method fills tables and returns the run. `tables` and `record` may be edited."""

    def __init__(self, sweep, seed=0):
        self.sweep, self.seed, self.rng = sweep, seed, np.random.default_rng(seed)
        self.tables = defaultdict(list)
        self.anchors = list(sweep.encoders) if sweep.anchor == "best" else [sweep.anchor]
        trainings = dict.fromkeys(
            [*product(sweep.encoders, sweep.seeds), *product(self.anchors, [sweep.seeds[0] + 1])]
        )
        self.record = {
            "format": 1,
            "sweep": sweep.model_dump(mode="json"),
            "anchors": dict.fromkeys(sweep.worlds, self.anchors),
            "models": [
                {
                    "env": env,
                    "model": model,
                    "seed": training_seed,
                    "epoch": sweep.train.epochs,
                    "key": "0" * 24,
                }
                for env, (model, training_seed) in product(sweep.worlds, trainings)
            ],
            "encoders": {
                name: parse_encoder(name)._asdict() | {"revision": "0" * 40, "preprocessing": "published"}
                for name in sweep.encoders
            },
            "holes": [],
        }
        self._episode_effects = {}

    def sample_estimate(self, mean, std, shared_key):
        """Return a statistic of 30 episodes. Seeds, episodes and their interaction each add about `std`.

        Calls with an equal `shared_key` represent seeds of one comparison, and share the episode effects.
        """
        scale = std * np.sqrt(30)
        episode_effects = self._episode_effects.setdefault(shared_key, self.rng.normal(0, scale, 30))
        values = mean + self.rng.normal(0, std) + episode_effects + self.rng.normal(0, scale, 30)
        return {
            "value": values.mean(),
            "influence": (values - values.mean()) / np.sqrt(30 * 29),
            "episodes": 30,
        }

    def add_alignment(self, scenario=converge_vits, episode_count=30, **options):
        for env in self.sweep.worlds:
            self.tables["alignment"] += generate_alignment_rows(
                self.sweep, env, self.anchors, scenario, episode_count, self.seed, **options
            )
        return self

    def add_sampled_alignment(self, get_mean, std=0.002):
        """Add m-kNN rows without computing neighbors. `get_mean` takes two (model, seed, space, epoch)."""
        constants = {"metric": "mutual_knn", "pooling": "mean", "neighbours": "all", "k": 10}
        constants |= {"null_mean": 0.02, "null_95": 0.03, "p_value": 0.005}
        for env, (a, b, is_detailed) in product(
            self.sweep.worlds, list_comparisons(self.sweep, self.anchors)
        ):
            if not is_detailed:
                estimate = self.sample_estimate(get_mean(a, b), std, (env, a[0], *a[2:], b[0], *b[2:]))
                representation_columns = build_side_columns("a", a) | build_side_columns("b", b)
                self.tables["alignment"].append({"env": env} | constants | representation_columns | estimate)
        return self

    def add_dynamics(self, means=(), std=0.002):
        """`means` is by model for trained pairs, and for "untrained", "shuffled_actions" and "ceiling"."""
        means = {"resnet18": 0, "untrained": 0, "shuffled_actions": 0, "ceiling": 0.2} | dict(means)
        sweep, final_epoch = self.sweep, self.sweep.train.epochs
        pairs = [("ceiling", sweep.anchor, sweep.seeds[0] + 1, sweep.anchor, sweep.seeds[0])]
        for model, anchor, seed in product(
            sweep.encoders, (sweep.anchor, *sweep.align.other_anchors), sweep.seeds
        ):
            conditions = (model, "untrained", "shuffled_actions") if model != anchor else ()
            pairs += [(condition, model, seed, anchor, seed) for condition in conditions]
        for env, (condition, model, seed, anchor, anchor_seed) in product(sweep.worlds, pairs):
            epoch = 0 if condition == "untrained" else final_epoch
            control = condition if condition == "shuffled_actions" else None
            self.tables["dynamics"].append(
                {
                    "env": env,
                    "pooling": "mean",
                    "neighbours": "other_episodes",
                    "a_control": control,
                    "b_control": control,
                }
                | build_side_columns("a", (model, seed, "predictor", epoch))
                | build_side_columns("b", (anchor, anchor_seed, "predictor", epoch))
                | self.sample_estimate(
                    means.get(condition, 0.15), std, (env, "dynamics", condition, model, anchor)
                )
            )
        return self

    def add_interchange(self, means=(), std=0.01):
        for env, seed in product(self.sweep.worlds, self.sweep.seeds):
            stitches = [stitch for stitch in self.sweep.get_stitch_ids(env) if stitch.control == "none"]
            for stitch, (condition, mean) in product(stitches, (INTERCHANGE_SCORES | dict(means)).items()):
                tags = {
                    "env": env,
                    "front": stitch.front,
                    "back": stitch.back,
                    "depth": stitch.depth,
                    "seed": seed,
                }
                estimate = self.sample_estimate(mean, std, (stitch, condition))
                self.tables["interchange"].append(tags | {"condition": condition} | estimate)
        return self

    def add_training(self, losses=()):
        """`losses` maps a model name to (final validation loss, copy loss)."""
        epoch_count = self.sweep.train.epochs
        for model, epoch in product(self.record["models"], range(epoch_count + 1)):
            index = self.sweep.encoders.index(model["model"])
            final, copy = dict(losses).get(model["model"], ((0.3 + 0.08 * index) / 2**index, 1 / 2**index))
            loss = final + (copy - final) * (1 - epoch / epoch_count) ** 2
            tags = {name: model[name] for name in ("env", "model", "seed")} | {
                "epoch": epoch,
                "device": "cpu",
            }
            self.tables["training"].append(
                tags | {"val_loss": loss, "train_loss": 0.9 * loss, "copy_loss": copy}
            )
        return self

    def _add_episodes(self, tags, difficulties, success_rate):
        max_plan_count = self.sweep.plan.replans
        has_planner = tags["model"] not in ("random", "no-op", "proprio")
        planner = {
            "planner": str(self.sweep.plan.planner) if has_planner else "none",
            "rollouts_per_plan": 1500 * has_planner,
        }
        for task, difficulty in enumerate(difficulties):
            uniform_sample = self.rng.random() if self.rng.random() < 0.3 else difficulty
            solved = None if tags["env"] in ("rope", "granular") else bool(uniform_sample < success_rate)
            plan_count = int(self.rng.integers(1, max_plan_count + 1)) if solved else max_plan_count
            final_distance = 0.2 if solved else (1.05 - success_rate) * (1 + uniform_sample)
            distances = np.linspace(2 + difficulty, final_distance, plan_count + 1).tolist()
            self.tables["episodes"].append(
                tags | planner | {"task": task, "distances": distances, "solved": solved}
            )
            key = {name: tags.get(name) for name in ("env", "role", "model", "seed")}
            self.tables["timings"].append(key | {"task": task, "seconds": 0.5 * plan_count})

    def _add_stitch_trials(self, stitch, seed):
        tags = stitch._asdict() | {"model": stitch.name, "seed": seed}
        for width in [0] if stitch.control == "linear" else self.sweep.stitch.widths:
            losses = {"val_loss": 0.3 + 0.3 / stitch.depth + 1 / (width + 10), "copy_loss": 1.0}
            self.tables["stitch_trials"].append(tags | {"width": width} | losses)
        return tags

    def add_planning(self, success_rates=(), seed_std=0.0):
        """`success_rates` is by model, baseline, "stitch" or stitching control; the default is 0.9."""
        sweep, success_rates = self.sweep, SUCCESS_RATES | dict(success_rates)
        for env, config in sweep.worlds.items():
            policies = [({"model": name, "role": "baseline"}, name) for name in sweep.plan.baselines]
            for name, seed in product(sweep.encoders, sweep.seeds):
                has_alpha0 = config.alpha and seed == sweep.seeds[0] and sweep.controls.without_proprio_cost
                policies += [
                    ({"model": name, "role": role, "seed": seed}, name)
                    for role in ("model", "alpha0")[: 1 + bool(has_alpha0)]
                ]
            for stitch, seed in product(sweep.get_stitch_ids(env), sweep.seeds[: sweep.stitch.seeds]):
                name = "stitch" if stitch.control == "none" else stitch.control
                policies.append((self._add_stitch_trials(stitch, seed) | {"role": "stitch"}, name))
            difficulties = self.rng.random(sweep.plan.tasks)
            for tags, name in policies if config.simulator else ():
                rate = success_rates.get(name, 0.9) + self.rng.normal(0, seed_std) * ("seed" in tags)
                self._add_episodes(
                    {"env": env} | tags, difficulties, rate / (2 if tags["role"] == "alpha0" else 1)
                )
        return self

    def _add_diagnosis(self, tags, distortion):
        controls = self.sweep.controls
        for task, _ in product(range(controls.diagnosis_tasks), range(controls.diagnosis_candidates)):
            distance, error = self.rng.uniform(0.1, 3), self.rng.uniform(0, 0.3)
            latent_distance = 0.5 * distance * np.exp(distortion * self.rng.normal())
            row = {
                "task": task,
                "alpha": 1.0,
                "planner": str(self.sweep.plan.planner),
                "predicted_cost": (latent_distance + error) ** 2 + distance**2,
                "real_cost": latent_distance**2 + distance**2,
                "bound": 4 * (latent_distance + error) * error,
                "visual_latent_distance": latent_distance,
                "proprio_latent_distance": distance,
                "task_distance": distance,
                "proprio_distance": 2 * distance,
            }
            self.tables["diagnosis"].append(tags | row)

    def _add_eigenmaps(self, tags, index, angles):
        for epoch in self.sweep.train.measured_epochs:
            noise = self.rng.normal(size=(len(angles), 2)) @ [1, 1j] * (0.05 + 0.1 * index) / (1 + epoch)
            points = np.exp(1j * (angles + index + epoch)) + noise
            constants = tags | {"epoch": epoch, "layer": 3, "components": 3 if epoch == index == 0 else 1}
            self.tables["eigenmaps"] += [
                constants | {"id": sample, "x": point.real, "y": point.imag, "state_0": angles[sample]}
                for sample, point in enumerate(points)
            ]

    def _add_predictions(self, tags):
        final = tags | {"epoch": self.sweep.train.epochs}
        for step in range(1, 5):
            self.tables["rollout_errors"].append(
                final | {"step": step, "relative_error": 0.1 * step + 0.02 * tags["seed"]}
            )
            for kind, color in (("real", "red"), ("reconstructed", "orange"), ("predicted", "yellow")):
                frame = {"example": 0, "step": step, "kind": kind, "png": encode_image("png", color)}
                self.tables["decoded_rollouts"].append(final | frame)
            for target in ("next_state", "state_change"):
                self.tables["probes"].append(
                    final | {"target": target, "layer": step, "value": self.rng.random()}
                )

    def add_descriptive_tables(self, sample_count=100):
        """Add the tables on which no verdict depends."""
        episodes = (row for row in self.tables["episodes"] if row["task"] < 2 and "seed" in row)
        clip = {"webp": encode_image("webp", "gray")}
        self.tables["clips"] = [{k: v for k, v in row.items() if k != "distances"} | clip for row in episodes]
        for env, config in self.sweep.worlds.items():
            for split, cells in (("train", [0, 1, 2]), ("train", [2, 3]), ("val", [5])):
                sizes = {"episodes": 10, "steps": 100, "frames": 20, "contacts": 25, "grid_cells": 16}
                self.tables["datasets"].append({"env": env, "split": split, "cells": cells} | sizes)
            angles = self.rng.uniform(0, 5, sample_count)
            for index, model in enumerate(self.sweep.encoders):
                tags = {"env": env, "model": model, "seed": self.sweep.seeds[0]}
                self._add_eigenmaps(tags, index, angles)
                if config.simulator:
                    self._add_diagnosis(tags, distortion=0.1 * index)
                for seed in self.sweep.seeds:
                    self._add_predictions(tags | {"seed": seed})
        return self

    def add_all_tables(self, sample_count=100, episode_count=30):
        self.add_alignment(episode_count=episode_count).add_dynamics().add_interchange()
        return self.add_training().add_planning().add_descriptive_tables(sample_count)

    def analyze(self):
        """Return the run's `CellAnalysis` without writing files."""
        frames = {
            name: conform_table(schema.build_table(rows).to_pandas(), schema)
            if (rows := self.tables[name])
            else get_empty_frame(name)
            for name, schema in SCHEMAS.items()
        }
        return CellAnalysis(
            CellData(self.record, frames, map(IncompleteJob.from_record, self.record["holes"]))
        )

    def write(self, directory):
        return write_run_directory(directory, self.record, self.tables)
