"""Errors with a user-facing message, reported without a traceback."""


class RayprhError(Exception):
    """A failure with a known cause. A retry would fail in the same way."""


class InputError(RayprhError, ValueError):
    """A setting, file or argument is invalid."""


class DeviceError(RuntimeError):
    """A worker cannot use its GPU. Not a `RayprhError`, because a retry on another node can succeed."""
