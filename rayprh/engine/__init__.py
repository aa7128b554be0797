"""Runs a study's jobs on Ray. No other package of rayprh imports Ray."""
