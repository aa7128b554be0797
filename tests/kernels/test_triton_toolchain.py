"""Checks of the Triton kernels that need no GPU."""

# ruff: noqa: E402

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")

from reference.dropout import expand_dropout_mask
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from rayprh.config import ModelSpec
from rayprh.kernels.triton_dropout import sample_dropout_mask
from rayprh.models.dino_wm.blocks import Block, BlockStack
from rayprh.models.dino_wm.fused_blocks import run_fused_blocks

MAX_SHARED_MEMORY_BYTES = {89: 99 * 1024, 90: 227 * 1024}


@pytest.mark.integration
def test_kernels_pass_in_the_interpreter():
    test_file = Path(__file__).with_name("test_triton_kernels.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(test_file)]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


def create_source(kernel, arguments):
    """Specialize `kernel` as a launch does: None is a constant, and multiples of 16 are marked."""
    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        if torch.is_tensor(value) or (not parameter.do_not_specialize and value % 16 == 0):
            attributes[(index,)] = [["tt.divisibility", 16]]
    return ASTSource(kernel, signature, constants, attributes)


@pytest.fixture
def launches(monkeypatch):
    """The source and options of each kernel in a paper-size training step, with all optional operands."""
    recorded = {}

    def record_launch(kernel, *arguments, grid, warmup, **options):
        by_name = dict(zip(kernel.arg_names, arguments, strict=False)) | options
        compiler_options = {name: value for name, value in options.items() if name not in kernel.arg_names}
        if all(value is not None for value in arguments):
            recorded[kernel.__name__] = create_source(kernel, by_name), compiler_options

    monkeypatch.setattr(triton.JITFunction, "run", record_launch)
    stack = BlockStack([Block(404, ModelSpec())]).to("meta")
    output, _ = run_fused_blocks(
        stack, torch.empty(2, 3, 196, 404, device="meta"), None, False, 0, torch.bfloat16
    )
    output.sum().backward()
    return recorded


@pytest.mark.integration
@pytest.mark.parametrize("capability", [89, 90])
def test_kernels_compile_within_shared_memory(launches, capability):
    assert len(launches) == 8
    for source, options in launches.values():
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= MAX_SHARED_MEMORY_BYTES[capability]


@pytest.fixture(params=[0.1, 0.5])
def standardized_mask(request):
    """A mask of 1000 x 1000 whose elements have mean 0 and variance 1 at the requested drop rate."""
    torch.manual_seed(0)
    probability = request.param
    is_dropped = expand_dropout_mask(sample_dropout_mask(1000, 1000, probability, "cpu"), (1000, 1000)) == 0
    return (is_dropped.float() - probability) / (probability * (1 - probability)) ** 0.5


def test_dropout_rate_is_binomial_in_every_row_and_column(standardized_mask):
    z_scores = torch.cat([standardized_mask.sum(0), standardized_mask.sum(1)]) / 1000**0.5
    assert abs(standardized_mask.mean()) < 4e-3
    assert z_scores.std() == pytest.approx(1, abs=0.06)
    assert z_scores.abs().max() < 5


def test_dropout_rows_are_uncorrelated(standardized_mask):
    z_scores = (standardized_mask @ standardized_mask.T / 1000**0.5)[~torch.eye(1000, dtype=torch.bool)]
    assert z_scores.std() == pytest.approx(1, abs=0.01)
    assert z_scores.abs().max() < 6.5
