"""A sweep expanded into a keyed graph of jobs, and access to its results without Ray."""

from rayprh.study.study import Study

__all__ = ["Study"]
