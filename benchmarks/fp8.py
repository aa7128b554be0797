"""The speedup and error of FP8 in the two largest projections of a rollout. Requires a GPU with FP8.

The times exclude quantization, so the speedup is an upper bound. rayprh does not use FP8.
"""

import copy
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cem import compute_elite_overlap
from benchmarks.harness import DEVICE, ON_GPU, Row, time_interleaved
from rayprh.kernels.cuda import compute_linear_gelu
from rayprh.models import WorldModel
from rayprh.planning import LatentObjective
from tests.reference.predictor import create_random_weights

FP8 = torch.float8_e4m3fn
ROW_COUNT, PADDED_HIDDEN_DIM, REPEAT_COUNT = 256 * 196, 416, 100


def round_to_fp8(x: Tensor) -> Tensor:
    """Round `x` to FP8 with one scale per row, and convert it back."""
    scale = x.abs().amax(-1, keepdim=True) / torch.finfo(FP8).max
    return (x / scale).to(FP8).to(x.dtype) * scale


def time_projection(name: str, output_dim: int, has_gelu: bool) -> Row:
    """Time one projection of 256 frames in both formats. Only bfloat16 has a fused GELU in cuBLAS."""
    from rayprh.kernels.triton_pointwise import apply_gelu

    x, weight = (torch.randn(n, PADDED_HIDDEN_DIM, device=DEVICE).bfloat16() for n in (ROW_COUNT, output_dim))
    bias, scale = torch.zeros(output_dim, device=DEVICE), torch.ones((), device=DEVICE)
    bfloat16_bias, fp8_x, fp8_weight = bias.bfloat16(), x.to(FP8), weight.to(FP8)

    def project_bfloat16() -> Tensor:
        return compute_linear_gelu(x, weight, bfloat16_bias) if has_gelu else F.linear(x, weight)

    def project_fp8() -> Tensor:
        output = torch._scaled_mm(fp8_x, fp8_weight.t(), scale, scale, out_dtype=x.dtype, use_fast_accum=True)
        return apply_gelu(output, bias) if has_gelu else output

    def create_workload(project: Callable[[], Tensor]) -> Callable[[], object]:
        project()
        return lambda: [project().shape for _ in range(REPEAT_COUNT)]

    seconds = time_interleaved(
        {"bfloat16": create_workload(project_bfloat16), "fp8": create_workload(project_fp8)}
    )
    return {
        "case": name,
        "bfloat16_seconds": seconds["bfloat16"] / REPEAT_COUNT,
        "speedup": seconds["bfloat16"] / seconds["fp8"],
    }


def measure_elite_overlap() -> Row:
    """Compare the 5 best of 50 candidates in 8 episodes with float32, rounding both projections to FP8."""
    model = WorldModel.from_dino_wm(create_random_weights(196, 384, 3)).to(DEVICE)
    rounded_model = copy.deepcopy(model)
    for block in rounded_model.blocks:
        for norm, layer in ((block.attention_norm, block.qkv), (block.mlp_norm, block.mlp_in)):
            norm.register_forward_hook(lambda module, inputs, output: round_to_fp8(output))
            layer.weight.data = round_to_fp8(layer.weight.data)
    torch.manual_seed(0)
    starts, goals = (
        model.latent(torch.randn(8, 196, 384, device=DEVICE), torch.randn(8, 4, device=DEVICE))
        for _ in range(2)
    )
    inputs = starts, goals, torch.randn(8, 50, 5, 10, device=DEVICE)
    float32_costs = LatentObjective(model, 1.0, "float32")(*inputs)
    return {"case": "elite overlap with float32"} | {
        name: compute_elite_overlap(LatentObjective(variant, 1.0)(*inputs), float32_costs, 5)
        for name, variant in (("bfloat16", model), ("fp8", rounded_model))
    }


@torch.no_grad()
def run() -> Iterator[Row]:
    """Yield nothing without FP8 hardware."""
    if ON_GPU and torch.cuda.get_device_capability() >= (8, 9):
        yield time_projection("QKV projection", 3072, has_gelu=False)
        yield time_projection("MLP input projection and GELU", 2048, has_gelu=True)
        yield measure_elite_overlap()
