"""DINO-WM's predictor."""
