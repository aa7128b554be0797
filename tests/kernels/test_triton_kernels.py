"""The Triton kernels against PyTorch: on a GPU, or in the interpreter through test_triton_toolchain."""

# ruff: noqa: E402

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if not (IS_INTERPRETED or torch.cuda.is_available()):
    pytest.skip("needs a GPU or TRITON_INTERPRET=1", allow_module_level=True)

from reference import predictor
from reference.dropout import expand_dropout_mask

from rayprh.config import ModelSpec
from rayprh.kernels import triton_pointwise
from rayprh.kernels.triton_attention import compute_frame_causal_attention, sample_attention_mask
from rayprh.kernels.triton_dropout import sample_dropout_mask
from rayprh.kernels.triton_pointwise import add_and_normalize, apply_gelu
from rayprh.models import WorldModel
from rayprh.models.dino_wm import fused_blocks
from rayprh.models.dino_wm.blocks import Adapter, Block, BlockStack, Mlp
from rayprh.models.dino_wm.fused_blocks import run_fused_blocks
from rayprh.models.dino_wm.fused_check import measure_relative_error
from rayprh.models.dino_wm.fused_selection import MAX_RELATIVE_ERROR, BlockShape

# The interpreter has no bfloat16.
DEVICE, DTYPE, TOLERANCE = ("cpu", torch.float32, 1e-3) if IS_INTERPRETED else ("cuda", torch.bfloat16, 2e-2)


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def shorten_interpreted_loops(monkeypatch):
    if IS_INTERPRETED:
        monkeypatch.setattr(triton_pointwise, "_TILES_PER_GRADIENT_PROGRAM", 2)


def sample_tensor(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert (actual.double() - expected.double()).norm() <= TOLERANCE * expected.double().norm()


def assert_same_outputs_and_gradients(actual, expected, inputs):
    upstream = [torch.randn_like(output) for output in actual]
    actual_gradients = torch.autograd.grad(actual, inputs, upstream)
    expected_gradients = torch.autograd.grad(expected, inputs, upstream)
    for pair in zip([*actual, *actual_gradients], [*expected, *expected_gradients], strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    ("frame_count", "query_frames", "token_count", "head_dim", "dropout"),
    [
        (2, 2, 196, 64, 0.1),
        (3, 2, 70, 16, 0.0),
        (3, 1, 64, 32, 0.5),
        (3, 3, 1, 16, 0.0),
        (4, 4, 25, 128, 0.1),
    ],
)
def test_attention_equals_dense_masked_attention(frame_count, query_frames, token_count, head_dim, dropout):
    batch_size, head_count = (1, 1) if IS_INTERPRETED and token_count > 100 else (2, 2)
    frame_major = sample_tensor(frame_count, batch_size, token_count, 3 * head_count * head_dim)
    qkv = frame_major.transpose(0, 1)
    mask = sample_attention_mask(qkv, head_count, query_frames, dropout)
    q, k, v = qkv.double().flatten(1, 2).unflatten(-1, (3, head_count, head_dim)).permute(2, 0, 3, 1, 4)
    frames, query_count = torch.arange(k.shape[2], device=DEVICE) // token_count, query_frames * token_count
    scores = (q @ k.mT / head_dim**0.5).masked_fill(frames[:, None] < frames, -torch.inf)[:, :, -query_count:]
    weights = scores.softmax(-1) * expand_dropout_mask(mask, scores.shape)
    expected = (weights @ v).transpose(1, 2).reshape(batch_size, query_frames, token_count, -1)
    actual = compute_frame_causal_attention(qkv, head_count, query_frames, mask)
    assert_same_outputs_and_gradients([actual], [expected], [frame_major])


def test_attention_rejects_unsupported_head_dim():
    with pytest.raises(ValueError, match="unsupported qkv"):
        compute_frame_causal_attention(sample_tensor(1, 1, 4, 3 * 24), 1, 1)


@pytest.mark.parametrize(("dim", "padded_dim", "dropout"), [(404, 416, 0.1), (30, 32, 0.0)])
def test_add_and_normalize_equals_layer_norm(dim, padded_dim, dropout):
    residual, bias = sample_tensor(19, dim, dtype=torch.float32), sample_tensor(dim, dtype=torch.float32)
    update, norm = sample_tensor(19, padded_dim), nn.LayerNorm(dim, device=DEVICE)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    mask = sample_dropout_mask(19, dim, dropout, residual.device)
    x = residual + (update[:, :dim] + bias) * expand_dropout_mask(mask, residual.shape)
    assert_same_outputs_and_gradients(
        add_and_normalize(residual, update, bias, norm, DTYPE, mask),
        [x, F.pad(norm(x), (0, padded_dim - dim))],
        [residual, update, bias, *norm.parameters()],
    )


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_apply_gelu_equals_exact_gelu(dropout):
    x, bias = sample_tensor(20, 300), sample_tensor(300, dtype=torch.float32)
    mask = sample_dropout_mask(20, 300, dropout, x.device)
    expected = F.gelu(x + bias) * expand_dropout_mask(mask, x.shape)
    assert_same_outputs_and_gradients([apply_gelu(x, bias, mask)], [expected], [x, bias])


@pytest.fixture
def stack():
    spec = ModelSpec(heads=1, head_dim=16, mlp_dim=16)
    modules = [Block(20, spec), Block(20, spec), Adapter(Mlp(20, None, 12)), Block(12, spec)]
    return BlockStack(modules).to(DEVICE).eval()


@pytest.mark.parametrize("last_frame_only", [False, True])
def test_fused_blocks_equal_eager_blocks(stack, last_frame_only):
    x = sample_tensor(2, 2, 5, 20, dtype=torch.float32)
    actual, _ = run_fused_blocks(stack, x, None, last_frame_only, 0, DTYPE)
    expected, _ = stack(x, last_frame_only=last_frame_only)
    assert_same_outputs_and_gradients([actual], [expected], [x, *stack.parameters()])


@pytest.mark.parametrize(("capacity", "requires_gradient"), [(3, False), (2, False), (3, True)])
def test_cached_frames_equal_whole_window(stack, capacity, requires_gradient):
    x, cache, outputs = sample_tensor(2, 3, 5, 20, dtype=torch.float32), None, []
    with torch.set_grad_enabled(requires_gradient):
        for frame in x.split(1, dim=1):
            output, cache = run_fused_blocks(stack, frame, cache, False, capacity, DTYPE)
            outputs.append(output)
    if requires_gradient:
        assert_same_outputs_and_gradients([torch.cat(outputs, dim=1)], [stack(x)[0]], [x])
    else:
        assert_close(torch.cat(outputs, dim=1), stack(x)[0])


def test_fused_rollout_equals_reference_predictor():
    weights = {
        name: value.to(DEVICE) for name, value in predictor.create_random_weights(3, 12, 2, 2, 1, 16).items()
    }
    model = WorldModel.from_dino_wm(weights, history=2).to(DEVICE)
    model.blocks.forward = lambda x, cache, last_frame_only, return_cache: run_fused_blocks(
        model.blocks, x, cache, last_frame_only, 2 * return_cache, DTYPE
    )
    inputs = [torch.randn(shape, device=DEVICE) for shape in ((3, 12), (4,), (2, 3, 10))]
    assert_close(model.rollout(*inputs)[0], predictor.rollout(weights, 2, *inputs)[0])


def test_first_use_check_accepts_the_kernels():
    assert measure_relative_error(BlockShape(2, 3, 20, 1, 16, 16, 0.1), DEVICE, DTYPE) < TOLERANCE


def test_first_use_check_rejects_a_faulty_kernel(monkeypatch):
    monkeypatch.setattr(
        fused_blocks,
        "compute_frame_causal_attention",
        lambda *arguments: compute_frame_causal_attention(*arguments).flip(0),
    )
    assert measure_relative_error(BlockShape(1, 3, 20, 1, 16, 16, 0.0), DEVICE, DTYPE) > MAX_RELATIVE_ERROR
