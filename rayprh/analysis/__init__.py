"""Statistics and claim tests, computed from the tables of a run directory alone."""
