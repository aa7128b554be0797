"""Frozen, validated settings."""

from rayprh.config.encoder import EncoderSpec, FeatureSpec
from rayprh.config.environment import SimulatorSpec
from rayprh.config.loading import PRESETS, load_sweep
from rayprh.config.model import ModelSpec
from rayprh.config.planner import PlannerSpec
from rayprh.config.resources import Resources
from rayprh.config.sweep import Sweep
from rayprh.config.train import TrainSpec

__all__ = [
    "PRESETS",
    "EncoderSpec",
    "FeatureSpec",
    "ModelSpec",
    "PlannerSpec",
    "Resources",
    "SimulatorSpec",
    "Sweep",
    "TrainSpec",
    "load_sweep",
]
