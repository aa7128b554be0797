"""Dependency scheduling. Nothing in this package imports Ray, so the simulation can drive it too."""
