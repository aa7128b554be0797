"""Users' classes, referenced as FILE.py:NAME and pinned to everything that determines their behavior."""

from rayprh.plugins.plugin import Plugin, resolve_plugin

__all__ = ["Plugin", "resolve_plugin"]
