import pytest
import torch
import torch.nn.functional as F

from rayprh import kernels
from rayprh.kernels import cuda, onednn

requires_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
# Each backend is called directly: without AVX-512, `kernels.linear` is `F.linear` itself.
BACKENDS = [
    pytest.param(onednn.linear, marks=requires_onednn, id="onednn"),
    pytest.param(cuda.linear, id="padded"),
]


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.fixture
def onednn_calls(monkeypatch):
    """Enable oneDNN on any CPU, and record the arguments of each `_multiply` call."""
    calls, multiply = [], onednn._multiply
    monkeypatch.setattr(onednn, "IS_ENABLED", True)
    monkeypatch.setattr(
        onednn, "_multiply", lambda *arguments: calls.append(arguments) or multiply(*arguments)
    )
    return calls


@pytest.mark.parametrize("linear", BACKENDS)
@pytest.mark.parametrize(
    ("row_count", "input_dim", "output_dim"), [(3, 5, 7), (100, 404, 96), (100, 96, 404)]
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_linear_and_its_gradients_equal_torch(linear, row_count, input_dim, output_dim, has_bias):
    x, weight = torch.randn(2, 2, row_count, input_dim), torch.randn(output_dim, input_dim) / input_dim**0.5
    bias = torch.randn(output_dim) if has_bias else None
    inputs = [tensor.requires_grad_() for tensor in (x, weight, bias) if tensor is not None]
    actual, expected = linear(x[:, -1:], weight, bias), F.linear(x[:, -1:], weight, bias)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    upstream = torch.randn_like(actual)
    gradients = (torch.autograd.grad(output, inputs, upstream) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)


@pytest.mark.parametrize("linear", BACKENDS)
def test_fused_gelu_is_exact(linear):
    x, weight = torch.randn(256, 128), torch.randn(128, 128) / 8
    torch.testing.assert_close(linear(x, weight, gelu=True), F.gelu(F.linear(x, weight)), atol=2e-5, rtol=0)


@requires_onednn
@pytest.mark.parametrize(("row_count", "call_count"), [(2, 0), (256, 1)])
def test_only_large_matmuls_use_onednn(onednn_calls, row_count, call_count):
    kernels.linear(torch.randn(row_count, 128), torch.randn(128, 128))
    assert len(onednn_calls) == call_count


@requires_onednn
def test_prepacked_weights_distinguish_views_and_biases(onednn_calls):
    x, weight, biases = torch.randn(3, 20, 1024), torch.randn(808, 1024) / 32, torch.randn(2, 808)
    layers = [(weight, None), (weight[:404], biases[0, :404]), (weight[:404], biases[1, :404])]
    with kernels.cache_prepacked_weights():
        for layer in [*layers, (weight[404:], None), (weight[:404], None), (weight[:512], None), *layers]:
            torch.testing.assert_close(kernels.linear(x, *layer), F.linear(x, *layer), atol=1e-4, rtol=0)
    assert [arguments[1].is_mkldnn for arguments in onednn_calls] == [True] * 9


@requires_onednn
def test_prepacked_weights_are_correct_after_address_reuse():
    x, weight = torch.randn(20, 1024), torch.randn(256, 1024) / 32
    with kernels.cache_prepacked_weights():
        for scale in range(4):  # Each temporary would be freed in time for the next to reuse its address.
            torch.testing.assert_close(
                onednn.linear(x, weight * scale), x @ weight.T * scale, atol=1e-4, rtol=0
            )


@requires_onednn
def test_prepacked_weights_expire_with_their_context():
    x, weight = torch.randn(20, 1024), torch.randn(256, 1024) / 32
    for _ in range(2):
        with kernels.cache_prepacked_weights():
            torch.testing.assert_close(onednn.linear(x, weight), x @ weight.T, atol=1e-4, rtol=0)
        weight.mul_(2)


@requires_onednn
@torch.no_grad()
def test_onednn_attention_equals_the_formula(onednn_calls, monkeypatch):
    monkeypatch.setattr(onednn, "IS_AMD_CPU", True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    q, k, v = torch.randn(2, 400, 3, 3, 64).permute(2, 0, 3, 1, 4)
    q = q[:, :, 200:]
    expected = torch.einsum("bhqk,bhkd->bqhd", (q @ k.mT / 8).softmax(-1), v).flatten(2)
    torch.testing.assert_close(kernels.attention(q, k, v, 0.0), expected, atol=1e-5, rtol=0)
    assert onednn_calls


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_cudnn_attention_is_excluded_only_with_dropout(dropout):
    with kernels.select_attention_backends(dropout):
        assert torch.backends.cuda.cudnn_sdp_enabled() == (not dropout)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("precision", "expected"), [("auto", False), ("float32", False), ("bfloat16", True)])
def test_cpu_uses_bfloat16_only_on_request(precision, expected):
    assert kernels.uses_bfloat16(torch.device("cpu"), precision) == expected
