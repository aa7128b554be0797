"""Fused kernels, compilation, CUDA graphs and chunk sizes, applied to an existing world model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rayprh.kernels import compile_function
from rayprh.kernels.cuda import mark_batch_dynamic
from rayprh.models.dino_wm.blocks import Block, BlockStack, KeysValues, StackCache
from rayprh.models.dino_wm.fused_selection import BlockShape, selects_triton

_CPU_CHUNK_ELEMENTS = 1 << 22  # Keeps the largest activation in the CPU cache.
_GPU_CHUNK_ELEMENTS = 1 << 29
_MAX_GPU_CHUNK_SIZE = 4096
_MIN_COMPILED_ELEMENTS = 1 << 17  # Per window. A smaller model's job is shorter than its compilation.

_active_kernels = "eager"


def get_active_kernels() -> str:
    """Return how the most recently accelerated model runs its blocks: "eager", "compiled" or "triton"."""
    return _active_kernels


def _set_active_kernels(name: str) -> None:
    global _active_kernels
    _active_kernels = name


def _call_compiled(block: nn.Module, x: Tensor, cache: KeysValues | None, *flags: bool) -> Any:
    mark_batch_dynamic(x, *(cache or ()))
    return compile_function(type(block).forward)(block, x, cache, *flags)


class CompiledBlockStack(BlockStack):
    """Runs each block through `torch.compile`. Blocks and models of equal shape share the compiled code."""

    def _get_forward(self, block: nn.Module) -> Callable[..., Any]:
        return functools.partial(_call_compiled, block)


class FusedBlockStack(CompiledBlockStack):
    """Runs the fused Triton kernels under bfloat16 autocast if they pass their check, and else compiles."""

    history: int

    def _get_shape(self, block: Block, token_count: int) -> BlockShape:
        head_dim = block.attention_out.in_features // block.heads
        mlp_dim, hidden_dim = block.mlp_in.weight.shape
        return BlockShape(
            self.history, token_count, hidden_dim, block.heads, head_dim, mlp_dim, block.dropout
        )

    def forward(
        self,
        x: Tensor,
        cache: StackCache | None = None,
        last_frame_only: bool = False,
        return_cache: bool = False,
    ) -> tuple[Tensor, StackCache | None]:
        """Compute `BlockStack.forward`. A cache can be extended only once."""
        shapes = (self._get_shape(block, x.shape[2]) for block in self if isinstance(block, Block))
        is_fused = (
            x.is_cuda
            and torch.is_autocast_enabled("cuda")
            and torch.get_autocast_dtype("cuda") == torch.bfloat16
            and all(selects_triton(shape, x.device) for shape in shapes)
        )
        _set_active_kernels("triton" if is_fused else "compiled")
        if not is_fused:
            return super().forward(x, cache, last_frame_only, return_cache)
        from rayprh.models.dino_wm.fused_blocks import run_fused_blocks

        capacity = self.history if return_cache else 0
        with torch.cuda.device(x.device):  # Triton launches on the current device.
            return run_fused_blocks(self, x, cache, last_frame_only, capacity, torch.bfloat16)


def accelerate[M: nn.Module](model: M, enabled: bool = True) -> M:
    """Enable CUDA graphs for a world model on a GPU, and fuse or compile its blocks if they are large.

    Call this after moving the model to its device. It modifies and returns `model`, whose state dict is
    unchanged. A model runs eagerly on a CPU, with `enabled=False`, or if `supports_cuda_graphs` is false.
    """
    world_model: Any = model
    enabled = enabled and world_model.device.type == "cuda" and world_model.supports_cuda_graphs
    world_model._uses_cuda_graphs = enabled
    is_compiled = enabled and world_model.architecture.activation_count >= _MIN_COMPILED_ELEMENTS
    blocks: Any = getattr(model, "blocks", ())
    if isinstance(blocks, BlockStack):
        blocks.__class__ = FusedBlockStack if is_compiled else BlockStack
        blocks.history = world_model.architecture.history
    elif is_compiled:
        for block in blocks:
            block.compile()
    _set_active_kernels("compiled" if is_compiled else "eager")
    return model


def uses_cuda_graphs(model: nn.Module) -> bool:
    """Return whether training steps and rollouts of `model` should run through a `CudaGraphCache`."""
    return getattr(model, "_uses_cuda_graphs", False)


def get_chunk_size(model: Any) -> int:
    """Return the number of candidates that the world model `model` should roll out in one batch."""
    activation_count = model.architecture.activation_count
    if model.device.type == "cuda":
        return min(_MAX_GPU_CHUNK_SIZE, max(1, _GPU_CHUNK_ELEMENTS // activation_count))
    return max(1, _CPU_CHUNK_ELEMENTS // activation_count)
