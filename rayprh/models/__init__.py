"""World models, which predict an encoder's next features from actions."""

from rayprh.config.architecture import Architecture
from rayprh.encoders.encoder import Encoder, load_encoder
from rayprh.models.base import WorldModel
from rayprh.models.registry import build_model
from rayprh.models.stitching import stitch

__all__ = ["Architecture", "Encoder", "WorldModel", "build_model", "load_encoder", "stitch"]
