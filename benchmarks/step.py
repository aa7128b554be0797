"""One training step at the paper's size, against stable-worldmodel's predictor."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.harness import DEVICE, ON_GPU, Row, require_valid, time_interleaved
from benchmarks.stable_worldmodel_baseline import build_baseline_predictor
from rayprh import kernels
from rayprh.config import TrainSpec
from rayprh.data.windows import Batch
from rayprh.models import WorldModel
from rayprh.models.acceleration import accelerate, get_active_kernels
from rayprh.training.trainer import Trainer
from tests.reference.predictor import create_random_weights


class BaselineTrainer:
    """Trains the baseline predictor on DINO-WM's loss. On a GPU it uses autocast and `torch.compile`."""

    def __init__(self, model: WorldModel) -> None:
        self.module = build_baseline_predictor(model)
        self.predictor = kernels.compile_function(self.module) if ON_GPU else self.module
        self.embeddings = copy.deepcopy(
            torch.nn.ModuleList([model.proprio_embedding, model.action_embedding])
        )
        parameters = [*self.module.parameters(), *self.embeddings.parameters()]
        self.optimizer = torch.optim.AdamW(parameters, 5e-4, fused=True)

    def compute_loss(self, predictor: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
        """Return the teacher-forced loss of `predictor` on `batch`."""
        visual, *controls = (tensor.float() for tensor in batch.to(DEVICE))
        embedded = (
            layer(x)[:, :, None].expand(*visual.shape[:3], -1)
            for layer, x in zip(self.embeddings, controls, strict=True)
        )
        tokens = torch.cat([visual, *embedded], dim=-1)
        with kernels.autocast(DEVICE, "auto"):
            predicted = predictor(tokens[:, :-1].flatten(1, 2))
        return (predicted - tokens[:, 1:].flatten(1, 2).detach())[..., :-10].square().mean()

    def step(self, batch: Batch) -> None:
        """Take one optimizer step."""
        self.compute_loss(self.predictor, batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def require_same_loss(self, model: WorldModel, batch: Batch) -> None:
        """Raise `RuntimeError` unless `model` has the same loss on `batch`, without dropout."""
        with kernels.autocast(DEVICE, "auto"):
            actual = model.eval()(*(tensor.float() for tensor in batch.to(DEVICE)))
        expected = self.compute_loss(self.module.eval(), batch)
        self.module.train()
        require_valid(
            torch.allclose(actual, expected, rtol=0.02 if ON_GPU else 1e-4), f"losses {actual}, {expected}"
        )


def run() -> list[Row]:
    """Time steps with dropout and AdamW in both implementations, after a warm-up step that compiles."""
    model = accelerate(WorldModel.from_dino_wm(create_random_weights(196, 384, 3)).to(DEVICE))
    batch_size, step_count = (32, 50) if ON_GPU else (2, 1)
    batch = Batch(*(torch.randn(batch_size, 4, *shape, device=DEVICE) for shape in ((196, 384), (4,), (10,))))
    trainer, peer = Trainer(model, TrainSpec(), seed=0), BaselineTrainer(model)
    peer.require_same_loss(model, batch)
    model.train()

    def create_workload(step: Callable[[Batch], object]) -> Callable[[], object]:
        step(batch)
        return lambda: [step(batch) for _ in range(step_count)]

    seconds = time_interleaved({"rayprh": create_workload(trainer.step), "peer": create_workload(peer.step)})
    row = {
        "case": f"one step, history 3, batch {batch_size}, {get_active_kernels()} kernels",
        "seconds": seconds["rayprh"] / step_count,
        "peer_seconds": seconds["peer"] / step_count,
        "ratio": seconds["peer"] / seconds["rayprh"],
    }
    return [row]
