import numpy as np
import pytest
import torch

from rayprh.encoders.encoder import load_encoder

PLUGIN = (
    "import torch\n\nclass Pool(torch.nn.AvgPool2d):\n    def __init__(self):\n        super().__init__(16)\n"
)


@pytest.fixture
def encoder(tmp_path):
    (tmp_path / "pool.py").write_text(PLUGIN)
    return load_encoder(f"{tmp_path}/pool.py:Pool", "cpu")


@pytest.fixture
def cropping_encoder(encoder):
    return load_encoder(encoder.spec.model_copy(update={"whole_frame": False}), "cpu")


@pytest.fixture
def wide_frames():
    """Two frames that differ only outside the central square."""
    frames = np.zeros((2, 480, 640, 3), np.uint8)
    frames[1, :64, :64] = 255
    return frames


def test_default_encoder_keeps_the_edges_of_a_wide_frame(encoder, wide_frames):
    assert encoder(wide_frames)[:, 0, 0].tolist() == [0, 1]


def test_cropping_encoder_discards_the_edges_of_a_wide_frame(cropping_encoder, wide_frames):
    assert not cropping_encoder(wide_frames).any()


@pytest.mark.parametrize("size", [96, 224, 300])
def test_square_frames_do_not_depend_on_cropping(encoder, cropping_encoder, size):
    frames = np.random.default_rng(0).integers(0, 256, (2, size, size, 3), dtype=np.uint8)
    assert torch.equal(encoder(frames), cropping_encoder(frames))
