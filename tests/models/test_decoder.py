import pytest
import torch

from rayprh.models.decoder import FeatureDecoder
from rayprh.training.decoder import train_decoder


@pytest.mark.parametrize("token_count", [1, 4, 5, 9, 196])
def test_image_shape_is_independent_of_token_count(token_count):
    images = FeatureDecoder(token_count, 6, image_size=32).decode_features(torch.randn(2, token_count, 6))
    assert (images.shape, images.dtype) == ((2, 32, 32, 3), torch.uint8)


def test_trained_decoder_locates_object():
    torch.manual_seed(0)
    cells = torch.eye(16).reshape(16, 4, 4)  # Frame i has a red square in cell i.
    images = torch.zeros(16, 32, 32, 3, dtype=torch.uint8)
    images[..., 0] = 255 * cells.repeat_interleave(8, dim=1).repeat_interleave(8, dim=2)
    features = torch.randn(16, 4, 8)
    decoded = train_decoder(features, images, 100, torch.device("cpu")).decode_features(features)
    brightness = torch.nn.functional.avg_pool2d(decoded[..., 0].float(), 8)
    assert brightness.flatten(1).argmax(dim=1).tolist() == list(range(16))
