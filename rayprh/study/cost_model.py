"""The cost of each kind of job, from sizes alone. The estimates set job priorities and a run's price."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from rayprh.config import FeatureSpec, ModelSpec, PlannerSpec, Resources
from rayprh.config.architecture import Architecture
from rayprh.config.builtin_encoders import parse_encoder
from rayprh.stages.job import CostEstimate, Job

SMALL_GPU_FRACTION = 0.25
_SMALL_FRAME_FLOPS = 1e9  # A predictor with fewer FLOPs per frame cannot saturate a GPU.
_SMALL_ENCODE_FLOPS = 1e14
_UNKNOWN_FEATURE_DIM, _UNKNOWN_GIGAFLOPS = 1024, 35.0  # For an encoder that is not built in.
_STEP_SECONDS = {"wall": 1e-5, "pointmaze": 3e-5, "pusht": 1.2e-4, "rope": 6e-3, "granular": 1e-2}
_UNKNOWN_STEP_SECONDS = 1e-3
_FRAME_SECONDS, _FRAME_BYTES = 1e-3, 5e3  # To render and compress, or to decompress, one frame.
_BLOCK_SECONDS = 1.5e-4  # Python's dispatch time for one call of one transformer block.
_CPU_ENCODER_SPEEDUP = 1.7  # Over `Rates.core`, because an encoder spends its time in large matmuls.
_REPLAN_FRACTION = 0.6  # Of `plan.replans`, because a solved episode terminates early.


class Rates(NamedTuple):
    """The FLOP/s that a CPU core and a GPU sustain in rayprh's predictors."""

    core: float = 80e9
    gpu: float = 40e12

    @classmethod
    def from_resources(cls, resources: Resources) -> "Rates":
        """Return the rates that `resources.rates` sets."""
        rates = resources.rates
        return cls(rates.core_gflops * 1e9 if rates.core_gflops else cls().core, rates.gpu_tflops * 1e12)


def estimate_seconds(job: Job, rates: Rates, on_gpu: bool, threads: int = 1) -> float:
    """Return the time of `job` on one worker, with its fraction of a GPU or with `threads` cores."""
    cost = job.cost
    if on_gpu and cost.gpu_fraction:
        model_seconds = cost.flops / (rates.gpu * cost.gpu_fraction)
    else:
        predictor_flops = cost.flops - cost.encoder_flops
        model_seconds = (predictor_flops + cost.encoder_flops / _CPU_ENCODER_SPEEDUP) / (rates.core * threads)
    return job.stage.startup_seconds + cost.seconds + model_seconds


class EncoderSize(NamedTuple):
    """The output shape of an encoder, and its FLOPs per frame."""

    tokens: int
    width: int
    flops: float
    is_estimated: bool  # True for an encoder that is not built in and has not been run.

    @classmethod
    def from_name(cls, name: str, features: FeatureSpec) -> "EncoderSize":
        """Return the size of the encoder `name` under the settings `features`."""
        encoder = parse_encoder(name)
        flops = (encoder.gigaflops or _UNKNOWN_GIGAFLOPS) * 1e9 * (features.patches / 14) ** 2
        tokens = 1 if encoder.output == "pooled" else features.grid_size**2
        return cls(tokens, encoder.width or _UNKNOWN_FEATURE_DIM, flops, is_estimated=encoder.width is None)

    @property
    def frame_bytes(self) -> int:
        """The size of one frame's float16 features."""
        return 2 * self.tokens * self.width

    def estimate_encoding_cost(self, frames: int) -> CostEstimate:
        """Return the cost of encoding and storing `frames` frames."""
        flops = frames * self.flops
        fraction = SMALL_GPU_FRACTION if flops < _SMALL_ENCODE_FLOPS else 1.0
        return CostEstimate(
            flops, frames * _FRAME_SECONDS, frames * self.frame_bytes, fraction, encoder_flops=flops
        )


def estimate_simulation_cost(simulator: str, steps: float, frames: int = 0) -> CostEstimate:
    """Return the cost of `steps` steps of `simulator`, and of rendering and storing `frames` frames."""
    step_seconds = _STEP_SECONDS.get(simulator, _UNKNOWN_STEP_SECONDS)
    return CostEstimate(
        seconds=steps * step_seconds + frames * _FRAME_SECONDS, disk_bytes=frames * _FRAME_BYTES
    )


def estimate_plan_count(tasks: int, replans: int) -> float:
    """Return the expected number of plans for `tasks` episodes of at most `replans` MPC iterations."""
    return tasks * max(1.0, replans * _REPLAN_FRACTION)


def estimate_analysis_cost(samples: int, partitions: int, partition_seconds: float) -> CostEstimate:
    """Return the cost of `partitions` statistics that each take `partition_seconds` per 1,000 samples."""
    return CostEstimate(
        seconds=partitions * (0.02 + partition_seconds * samples / 1000),
        disk_bytes=partitions * samples * 1e3,
    )


@dataclass(frozen=True)
class ModelSize:
    """The cost of the jobs of a predictor with settings `spec` and `history` context frames."""

    encoder: EncoderSize
    spec: ModelSpec
    history: int

    @cached_property
    def architecture(self) -> Architecture:
        """The predictor's shape. The action and proprio lengths are placeholders that no count uses."""
        return Architecture(
            tokens=self.encoder.tokens,
            visual_dim=self.encoder.width,
            proprio_dim=1,
            action_dim=1,
            history=self.history,
            model=self.spec,
        )

    @property
    def frame_flops(self) -> float:
        """Forward FLOPs per frame."""
        return self.architecture.frame_flops

    @property
    def weight_bytes(self) -> int:
        """The size of the float32 weights, and of their gradient."""
        return 4 * self.architecture.matmul_parameter_count

    @property
    def gpu_fraction(self) -> float:
        """The fraction of a GPU that one worker reserves."""
        return SMALL_GPU_FRACTION if self.frame_flops < _SMALL_FRAME_FLOPS else 1.0

    def estimate_training_cost(
        self, windows: int, batch_size: int, unstored_frame_count: int, epochs: int, copy_count: int
    ) -> CostEstimate:
        """Return the cost of `epochs` passes over `windows` windows, and `copy_count` weight copies.

        Each pass encodes `unstored_frame_count` frames again.
        """
        encoding = self.encoder.estimate_encoding_cost(unstored_frame_count)
        flops = 3 * windows * self.history * self.frame_flops + encoding.flops
        step_count = epochs * windows / batch_size
        dispatch_seconds = 4 * step_count * self.spec.depth * _BLOCK_SECONDS
        return CostEstimate(
            flops=epochs * flops,
            seconds=dispatch_seconds + epochs * encoding.seconds,
            disk_bytes=self.weight_bytes * copy_count,
            gpu_fraction=max(self.gpu_fraction, encoding.gpu_fraction),
            epochs=epochs,
            dispatch_seconds=dispatch_seconds,
            gradient_bytes=self.weight_bytes * step_count,
            encoder_flops=epochs * encoding.flops,
        )

    def estimate_hidden_state_cost(self, samples: int, epochs: int) -> CostEstimate:
        """Return the cost of the hidden states of `samples` windows at each of `epochs` checkpoints."""
        disk_bytes = epochs * samples * self.spec.depth * self.architecture.hidden_dim * 8
        return CostEstimate(
            epochs * samples * self.history * self.frame_flops, 0.1 * epochs, disk_bytes, self.gpu_fraction
        )

    def estimate_planning_cost(
        self, planner: PlannerSpec, horizon: int, tasks: int, plans: float, simulator_seconds: float
    ) -> CostEstimate:
        """Return the cost of `plans` searches of `horizon` steps in `tasks` episodes, plus simulation."""
        frame_pass_count = sum(1 if step < self.history else self.history for step in range(horizon))
        flops = sum(planner.populations) * frame_pass_count * self.frame_flops
        encoder_flops = (plans + tasks) * self.encoder.flops  # Each plan's observation, and each goal.
        overhead = planner.iterations * horizon * self.spec.depth * _BLOCK_SECONDS
        return CostEstimate(
            plans * flops + encoder_flops,
            plans * overhead + simulator_seconds,
            plans * 2e3,
            self.gpu_fraction,
            encoder_flops=encoder_flops,
        )
