"""Readers of external dataset formats, one module per format."""
