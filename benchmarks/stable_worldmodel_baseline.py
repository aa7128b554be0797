"""stable-worldmodel's predictor, rollout and CEM solver, loaded with the weights of a rayprh model."""

import contextlib
import io
import itertools
from types import SimpleNamespace

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_worldmodel import PlanConfig
from stable_worldmodel.solver import CEMSolver
from stable_worldmodel.wm.prejepa.module import CausalPredictor, Embedder
from stable_worldmodel.wm.prejepa.prejepa import PreJEPA
from torch import Tensor, nn

from rayprh.config import PlannerSpec
from rayprh.kernels import compile_function
from rayprh.models import WorldModel
from rayprh.models.dino_wm.state_dict import map_module_names


def build_baseline_predictor(model: WorldModel) -> CausalPredictor:
    """Return stable-worldmodel's transformer with the blocks, positions and final norm of `model`."""
    architecture, spec = model.architecture, model.architecture.model
    sizes = {
        "num_patches": architecture.tokens,
        "num_frames": architecture.history,
        "dim": architecture.hidden_dim,
        "depth": spec.depth,
    }
    predictor = CausalPredictor(
        **sizes, heads=spec.heads, dim_head=spec.head_dim, mlp_dim=spec.mlp_dim, dropout=spec.dropout
    )
    for module_name, baseline_name in map_module_names(spec.depth).items():
        if baseline_name.startswith("predictor."):
            module = predictor.get_submodule(baseline_name.removeprefix("predictor."))
            module.load_state_dict(model.get_submodule(module_name).state_dict())
    predictor.pos_embedding.data = model.positions.detach().flatten(0, 1)[None].clone()
    return predictor.to(model.device)


class _ProjectedPredictor(nn.Module):
    """The baseline transformer between the input and output layers of a model with `inner_width`."""

    def __init__(self, model: WorldModel) -> None:
        super().__init__()
        self.transformer = build_baseline_predictor(model)
        self.weight_in = torch.cat(
            [m.weight for m in (model.visual_in, model.proprio_in, model.action_in)], dim=1
        )
        self.bias_in, padding = model.visual_in.bias, model.architecture.model.embed_dim
        self.weight_out = nn.functional.pad(model.head.weight, (0, 0, 0, padding))
        self.bias_out = nn.functional.pad(model.head.bias, (0, padding))
        self.skip_gain = torch.ones_like(self.bias_out)
        if model.skip_gain is not None:
            self.skip_gain[: model.architecture.visual_dim] = model.skip_gain.detach()

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.transformer(nn.functional.linear(tokens, self.weight_in, self.bias_in))
        return torch.addcmul(
            nn.functional.linear(hidden, self.weight_out, self.bias_out), tokens, self.skip_gain
        )


class _IdentityEncoder(nn.Module):
    """Replaces the baseline's encoder, so that both implementations start from the same features."""

    def forward(self, features: Tensor, **_: object) -> SimpleNamespace:
        return SimpleNamespace(last_hidden_state=nn.functional.pad(features, (0, 0, 1, 0)))


class _VisualCostOnly(PreJEPA):
    def criterion(self, info: dict, action_candidates: Tensor) -> Tensor:
        return (
            (info["predicted_pixels_emb"][:, :, -1:] - info["pixels_goal_emb"]).square().mean(dim=(2, 3, 4))
        )


class BaselinePlanner:
    """The baseline planner. Starts and goals are normalized pairs of visual (E, P, C) and proprio (E, p).

    Args:
        model: The source of the weights.
        alpha: The weight of the proprio cost, 0 or 1.
        tuned: Use bfloat16 autocast and `torch.compile`.
    """

    def __init__(self, model: WorldModel, alpha: float, tuned: bool = False) -> None:
        embedders = nn.ModuleDict()
        for name, layer in (("proprio", model.proprio_embedding), ("action", model.action_embedding)):
            embedders[name] = embedder = Embedder(in_chans=layer.in_features, emb_dim=layer.out_features)
            embedder.patch_embed.load_state_dict({"weight": layer.weight[..., None], "bias": layer.bias})
        predictor = (
            _ProjectedPredictor(model)
            if model.architecture.model.inner_width
            else build_baseline_predictor(model)
        )
        predictor = compile_function(predictor) if tuned else predictor
        model_class = {0: _VisualCostOnly, 1: PreJEPA}[alpha]
        self.model = model_class(
            _IdentityEncoder(), predictor, embedders, history_size=model.architecture.history
        )
        self.model.to(model.device).eval()
        self.device, self.tuned, self.action_dim = model.device, tuned, model.architecture.action_dim
        self._call_counter = itertools.count()

    def _build_info(self, starts: tuple[Tensor, Tensor], goals: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        episode_count = len(starts[0])
        info = dict(zip(("pixels", "proprio", "goal", "goal_proprio"), (*starts, *goals), strict=True))
        info["action"] = torch.zeros(episode_count, self.action_dim)
        # stable-worldmodel caches the embedded start and goal by these two keys.
        info |= {
            "id": torch.arange(episode_count),
            "step_idx": torch.full((episode_count,), next(self._call_counter)),
        }
        return {name: value[:, None].to(self.device) for name, value in info.items()}

    def _create_autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.tuned)

    @torch.inference_mode()
    def costs(self, starts: tuple[Tensor, Tensor], goals: tuple[Tensor, Tensor], actions: Tensor) -> Tensor:
        """Return the costs (E, N) of normalized `actions` (E, N, T, A)."""
        info = {
            k: v[:, None].expand(*actions.shape[:2], *v.shape[1:])
            for k, v in self._build_info(starts, goals).items()
        }
        with self._create_autocast():
            return self.model.get_cost(info, actions).float()

    def plan(
        self,
        starts: tuple[Tensor, Tensor],
        goals: tuple[Tensor, Tensor],
        spec: PlannerSpec,
        horizon: int,
        episode_batch_size: int,
        seed: int = 0,
    ) -> Tensor:
        """Return the CEM plans (E, `horizon`, A), solving `episode_batch_size` episodes at a time."""
        solver = CEMSolver(
            self.model,
            episode_batch_size,
            spec.candidates,
            1,
            spec.iterations,
            spec.elites,
            self.device,
            seed,
        )
        space = Box(-np.inf, np.inf, (len(starts[0]), self.action_dim))
        solver.configure(action_space=space, n_envs=len(starts[0]), config=PlanConfig(horizon, horizon))
        with self._create_autocast(), contextlib.redirect_stdout(io.StringIO()):
            return solver.solve(self._build_info(starts, goals))["actions"]
