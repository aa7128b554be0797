from pathlib import Path

import pytest
import torch
from models.factories import create_architecture
from torch import nn

from rayprh.config import ModelSpec
from rayprh.errors import InputError
from rayprh.models import WorldModel, build_model
from rayprh.models.checker import list_violations, require_valid_model
from rayprh.study.model_plugins import check_predictor, resolve_predictor

EXAMPLES = Path(__file__).parents[2] / "examples"


class LinearModel(WorldModel):
    def __init__(self, architecture):
        super().__init__(architecture)
        self.action_in = nn.Linear(architecture.action_dim, architecture.latent_dim)
        self.blocks = nn.ModuleList([nn.Linear(architecture.latent_dim, architecture.latent_dim)])

    def embed_inputs(self, latent, actions):
        return latent + self.action_in(actions).unsqueeze(2)

    def project_output(self, tokens):
        return tokens


def create_faulty_model(**methods):
    return type("FaultyModel", (LinearModel,), methods)(create_architecture())


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"project_output": lambda self, tokens: tokens[..., :6]}, "expected (2, 1, 4, 16)"),
        ({"run_block": lambda self, index, tokens, actions: tokens.flatten(1, 2)}, "block 0 returned shape"),
        ({"project_output": lambda self, tokens: tokens - tokens.mean(0)}, "other windows of the batch"),
        ({"project_output": lambda self, tokens: tokens.flip(1)}, "depends on later frames"),
        ({"project_output": lambda self, tokens: tokens + torch.rand(())}, "not deterministic"),
        ({"project_output": lambda self, tokens: tokens / 0}, "NaN or infinity"),
        ({"embed_inputs": lambda self, latent, actions: latent}, "does not depend on the actions"),
        ({"embed_inputs": lambda self, latent, actions: latent.add_(actions[..., :1, None])}, "in place"),
        ({"compute_loss": lambda self, latent, actions: latent}, "scalar tensor"),
        ({"compute_loss": lambda self, latent, actions: latent.sum()}, "trainable parameter"),
        ({"project_output": WorldModel.project_output}, "does not implement project_output"),
    ],
)
def test_violation_is_reported(methods, message):
    assert message in "\n".join(list_violations(create_faulty_model(**methods)))


def test_modules_in_python_list_are_reported():
    model = LinearModel(create_architecture())
    model.layers = [nn.Linear(2, 2)]
    assert list_violations(model) == ["modules in layers would not be trained or saved; use nn.ModuleList"]


def test_error_lists_all_violations():
    model = create_faulty_model(
        embed_inputs=lambda self, latent, actions: latent.flip(1),
        compute_loss=lambda self, latent, actions: latent,
    )
    with pytest.raises(InputError, match=r"later frames\n.*the actions\n.*scalar tensor"):
        require_valid_model(model)


def test_check_preserves_weights_and_generator():
    model = LinearModel(create_architecture())
    weight, generator_state = model.action_in.weight.clone(), torch.get_rng_state()
    list_violations(model)
    assert torch.equal(model.action_in.weight, weight)
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_example_predictor_has_no_violations():
    assert check_predictor(ModelSpec(architecture="my_predictor.py:Mixer"), EXAMPLES) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architecture": "my_predictor.py:MixerBlock"}, "must be a subclass of rayprh.models.WorldModel"),
        ({"architecture": "my_predictor.py:Mixer", "arguments": {"size": 1}}, "unexpected keyword argument"),
    ],
)
def test_construction_failure_is_reported(settings, message):
    (violation,) = check_predictor(ModelSpec(**settings), EXAMPLES)
    assert message in violation


def test_build_model_does_not_execute_file_named_by_settings():
    with pytest.raises(InputError, match="requires plugin="):
        build_model(create_architecture(architecture=f"{EXAMPLES}/my_predictor.py:Mixer"))


def test_digest_covers_file_named_by_argument(tmp_path):
    (tmp_path / "model.py").write_text("class Model: ...")
    spec, digests = ModelSpec(architecture="model.py:Model", arguments={"files": ["weights.bin"]}), set()
    for content in ("a", "bb"):
        (tmp_path / "weights.bin").write_text(content)
        digests.add(resolve_predictor(spec, tmp_path).digest)
    assert len(digests) == 2
