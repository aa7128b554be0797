"""Compare the fused kernels with PyTorch on one block, and time both.

`fused_selection` runs this module in a subprocess, because a faulty kernel can invalidate a CUDA context:

    python -m rayprh.models.dino_wm.fused_check DEVICE BLOCK_SHAPE_AS_JSON
"""

import functools
import json
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

from rayprh.config import ModelSpec
from rayprh.kernels import autocast, select_attention_backends
from rayprh.kernels.cuda_graphs import CudaGraphCache
from rayprh.models.dino_wm.blocks import Block, BlockStack
from rayprh.models.dino_wm.fused_blocks import run_fused_blocks
from rayprh.models.dino_wm.fused_selection import BlockShape, KernelMeasurement

_COMPARED_BATCH_SIZE, _TIMED_BATCH_SIZE = 2, 32
_TIMED_ROUNDS = 20
_NEGLIGIBLE_DROPOUT = 1e-9  # Selects the kernels compiled with dropout, without changing the expected result.

type _Forward = Callable[[Tensor], Tensor]


def _build_stack(shape: BlockShape, dropout: float, device: torch.device) -> BlockStack:
    spec = ModelSpec(heads=shape.heads, head_dim=shape.head_dim, mlp_dim=shape.mlp_dim, dropout=dropout)
    return BlockStack([Block(shape.hidden_dim, spec)]).to(device)


def _sample_inputs(shape: BlockShape, batch_size: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return an input, and a gradient of the output."""
    return torch.randn(2, batch_size, shape.history, shape.tokens, shape.hidden_dim, device=device).unbind()


def _run_fused(stack: BlockStack, dtype: torch.dtype, x: Tensor) -> Tensor:
    return run_fused_blocks(stack, x, None, False, 0, dtype)[0]


@torch.no_grad()
def _run_fused_with_cache(stack: BlockStack, dtype: torch.dtype, x: Tensor) -> Tensor:
    cache, outputs = None, []
    for frame in x.split(1, dim=1):
        output, cache = run_fused_blocks(stack, frame, cache, True, x.shape[1], dtype)
        outputs.append(output)
    return torch.cat(outputs, dim=1)


def _compute_step(forward: _Forward, stack: BlockStack, x: Tensor, upstream: Tensor) -> list[Tensor]:
    """Return output - `x`, so that the residual does not dominate the comparison, and its gradients."""
    x = x.detach().requires_grad_()
    delta = forward(x) - x
    return [delta.detach(), *torch.autograd.grad(delta, [x, *stack.parameters()], upstream)]


def measure_relative_error(shape: BlockShape, device: torch.device, dtype: torch.dtype) -> float:
    """Return the largest relative error of the fused kernels in `dtype` against PyTorch in float32.

    It covers the output and all gradients in evaluation and training mode, and inference with a cache.
    """
    stack = _build_stack(shape, _NEGLIGIBLE_DROPOUT if shape.dropout else 0.0, device).eval()
    x, upstream = _sample_inputs(shape, _COMPARED_BATCH_SIZE, device)
    expected = _compute_step(lambda x: stack(x)[0], stack, x, upstream)
    pairs = [(_run_fused_with_cache(stack, dtype, x) - x, expected[0])]
    for is_training in (False, True):
        forward = functools.partial(_run_fused, stack.train(is_training), dtype)
        pairs += zip(_compute_step(forward, stack, x, upstream), expected, strict=True)
    errors = [(actual - reference).norm() / reference.norm() for actual, reference in pairs]
    return torch.stack(errors).max().item()


def _measure_step_seconds(forward: _Forward, stack: BlockStack, *inputs: Tensor) -> float:
    """Return the minimum duration of a step, which other jobs on the GPU affect least."""
    graphs, durations = CudaGraphCache(), []
    for _ in range(_TIMED_ROUNDS):
        start_time = time.perf_counter()
        graphs.replay(functools.partial(_compute_step, forward, stack), *inputs)
        torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def measure_kernels(shape: BlockShape, device: torch.device) -> KernelMeasurement:
    """Measure the fused kernels' error, and the time of both implementations, in bfloat16."""
    torch.manual_seed(0)
    stack, inputs = (
        _build_stack(shape, shape.dropout, device),
        _sample_inputs(shape, _TIMED_BATCH_SIZE, device),
    )

    def run_eager(x: Tensor) -> Tensor:
        with autocast(device, "bfloat16"), select_attention_backends(shape.dropout):
            return stack(x)[0]

    return KernelMeasurement(
        relative_error=measure_relative_error(shape, device, torch.bfloat16),
        triton_seconds=_measure_step_seconds(
            functools.partial(_run_fused, stack, torch.bfloat16), stack, *inputs
        ),
        pytorch_seconds=_measure_step_seconds(run_eager, stack, *inputs),
    )


if __name__ == "__main__":
    torch.cuda.set_device(sys.argv[1])
    print(json.dumps(measure_kernels(BlockShape(*json.loads(sys.argv[2])), torch.device(sys.argv[1]))))
