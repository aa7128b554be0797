"""Datasets: episode shards, training windows, features and importers."""
