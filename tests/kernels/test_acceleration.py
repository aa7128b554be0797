import logging
import subprocess

import pytest
import torch
from reference.predictor import create_random_weights

from rayprh import kernels
from rayprh.config import ModelSpec, PlannerSpec, TrainSpec
from rayprh.data.windows import Batch
from rayprh.kernels import onednn
from rayprh.models import Architecture, WorldModel, build_model, stitch
from rayprh.models.acceleration import CompiledBlockStack, accelerate, get_active_kernels, uses_cuda_graphs
from rayprh.models.dino_wm import fused_selection
from rayprh.models.dino_wm.fused_selection import BlockShape, KernelMeasurement
from rayprh.planning import LatentObjective, cem
from rayprh.training.trainer import Trainer

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SHAPE, CPU = BlockShape(3, 196, 404, 16, 64, 2048, 0.1), torch.device("cpu")


def create_model(seed=0, token_count=4, visual_dim=12, head_count=2):
    return WorldModel.from_dino_wm(create_random_weights(token_count, visual_dim, 3, 2, head_count, 64, seed))


def create_large_model():
    return create_model(token_count=196, visual_dim=384, head_count=16)


def sample_objective_inputs(model, candidate_count=10):
    torch.manual_seed(0)
    starts, goals = torch.randn(2, 3, model.architecture.tokens, model.architecture.latent_dim)
    return [tensor.to(model.device) for tensor in (starts, goals, torch.randn(3, candidate_count, 5, 10))]


def sample_batch(model, batch_size=4):
    shapes = (model.architecture.tokens, model.architecture.visual_dim), (4,), (10,)
    return Batch(*(torch.randn(batch_size, 4, *shape) for shape in shapes))


def test_accelerate_leaves_a_cpu_model_eager():
    assert not uses_cuda_graphs(accelerate(create_model()))
    assert get_active_kernels() == "eager"


@pytest.mark.integration
def test_compilation_is_shared_by_models_and_batch_sizes(monkeypatch, request):
    graphs, compile_function = [], torch.compile

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda f, **options: compile_function(f, backend=record_graph, **options)
    )
    kernels.compile_function.cache_clear()
    request.addfinalizer(kernels.compile_function.cache_clear)
    graph_counts = []
    for seed, candidate_count in enumerate((10, 30)):
        model = create_model(seed)
        inputs = sample_objective_inputs(model, candidate_count)
        expected = LatentObjective(model, 1.0)(*inputs)
        model.blocks.__class__ = CompiledBlockStack
        torch.testing.assert_close(LatentObjective(model, 1.0)(*inputs), expected)
        graph_counts.append(len(graphs))
    assert 0 < graph_counts[0] == graph_counts[1] <= 5  # One for each kind of block call.


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_cem_allows_a_cost_function_to_modify_its_weights():
    x, weight, errors = torch.randn(64, 512), torch.randn(512, 512) / 64, []

    def compute_costs(actions):
        weight.mul_(2)
        errors.append((onednn.linear(x, weight) - x @ weight.T).abs().max())
        return actions.sum(dim=(2, 3))

    cem(compute_costs, (5, 2), PlannerSpec(iterations=3), [torch.Generator()])
    assert max(errors) < 1e-3


@pytest.fixture
def check_results(monkeypatch, tmp_path):
    """A queue of results, or exceptions, that replaces the subprocess check."""
    pytest.importorskip("triton")
    results = []

    def run_check(shape, device):
        if isinstance(result := results.pop(0), Exception):
            raise result
        return result

    monkeypatch.setenv("RAYPRH_CACHE", str(tmp_path))
    monkeypatch.setattr(fused_selection, "_describe_platform", lambda device: ["mock GPU"])
    monkeypatch.setattr(fused_selection, "_run_check", run_check)
    monkeypatch.setattr(fused_selection, "selects_triton", fused_selection.selects_triton.__wrapped__)
    return results


@pytest.mark.parametrize(
    ("measurement", "expected"),
    [((0.005, 1, 2), True), ((0.005, 2, 1), False), ((0.2, 1, 2), False), ((float("nan"), 1, 2), False)],
)
def test_triton_is_selected_only_if_accurate_and_faster(check_results, measurement, expected):
    check_results.append(KernelMeasurement(*measurement))
    assert fused_selection.selects_triton(SHAPE, CPU) == expected


def test_selection_is_cached_on_disk_by_shape(check_results):
    check_results += [KernelMeasurement(0.005, 1, 2), KernelMeasurement(0.005, 2, 1)]
    shapes = [SHAPE, SHAPE, SHAPE._replace(tokens=64), SHAPE]
    assert [fused_selection.selects_triton(shape, CPU) for shape in shapes] == [True, True, False, True]


def test_failed_check_falls_back_without_being_cached(check_results):
    check_results += [subprocess.SubprocessError("exit status -11"), KernelMeasurement(0.005, 1, 2)]
    assert [fused_selection.selects_triton(SHAPE, CPU) for _ in range(2)] == [False, True]


def test_selection_is_logged(check_results, caplog):
    check_results.append(KernelMeasurement(0.005, 1, 2))
    with caplog.at_level(logging.INFO, fused_selection.__name__):
        fused_selection.selects_triton(SHAPE, CPU)
    assert "Using Triton kernels" in caplog.text


def test_unsupported_head_dim_falls_back_without_a_check(check_results):
    assert not fused_selection.selects_triton(SHAPE._replace(head_dim=24), CPU)


@requires_gpu
@pytest.mark.parametrize(
    ("precision", "tolerance", "expected_kernels"),
    [("float32", 1e-3, "compiled"), ("bfloat16", 3e-2, "triton")],
)
def test_accelerated_costs_equal_cpu_costs(precision, tolerance, expected_kernels):
    model = create_large_model()
    expected = LatentObjective(model, 1.0)(*sample_objective_inputs(model))
    objective = LatentObjective(accelerate(model.cuda()), 1.0, precision)
    for _ in range(2):  # Captured, then replayed.
        actual = objective(*sample_objective_inputs(model)).cpu()
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0)
    assert get_active_kernels() == expected_kernels


@requires_gpu
def test_cem_does_not_synchronize_between_iterations():
    model = create_model().cuda()
    objective, (starts, goals, _) = LatentObjective(model, 1.0), sample_objective_inputs(model)

    def compute_costs(actions):
        torch.cuda.set_sync_debug_mode("error")
        return objective(starts, goals, actions)

    try:
        plans = cem(compute_costs, (5, 10), PlannerSpec(), [torch.Generator() for _ in starts], "cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert plans.isfinite().all()


@requires_gpu
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize(
    ("factory", "precision", "tolerance"),
    [(create_model, "float32", 3e-3), (create_large_model, "bfloat16", 2e-2)],
)
def test_accelerated_training_follows_eager_float32_training(factory, precision, tolerance, optimizer):
    batches, losses = [sample_batch(factory(), batch_size) for batch_size in (4, 4, 3)] * 3, []
    for is_accelerated in (False, True):
        model = accelerate(factory().cuda(), is_accelerated)
        spec = TrainSpec(learning_rate=3e-3, optimizer=optimizer)
        trainer = Trainer(model, spec, seed=0, precision=precision if is_accelerated else "float32")
        losses.append(torch.stack([trainer.step(batch) for batch in batches]))
    assert losses[0][-1] < losses[0][2]
    torch.testing.assert_close(*losses, rtol=tolerance, atol=0)


@requires_gpu
def test_captured_dropout_changes_each_step_and_is_seeded():
    model = accelerate(create_large_model().cuda().train())
    trainer, batch, runs = Trainer(model, TrainSpec(learning_rate=1e-30), seed=0), sample_batch(model), []
    for _ in range(2):  # The first run includes the capture.
        torch.manual_seed(1)
        runs.append([trainer.step(batch).item() for _ in range(3)])
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 3


@requires_gpu
@pytest.mark.parametrize("architecture", ["dino_wm", "adaln", "stitched"])
def test_accelerated_bfloat16_training_reduces_loss(architecture):
    torch.manual_seed(0)
    spec = ModelSpec(depth=2, architecture="adaln" if architecture == "adaln" else "dino_wm")
    model = build_model(
        Architecture(tokens=196, visual_dim=384, proprio_dim=4, action_dim=10, history=3, model=spec)
    )
    if architecture == "stitched":
        model = stitch(model, model, 1, 64)
    trainer, batch = Trainer(accelerate(model.cuda().train()), TrainSpec(), seed=0), sample_batch(model)
    losses = [trainer.step(batch).item() for _ in range(20)]
    assert losses[-1] < losses[0]
