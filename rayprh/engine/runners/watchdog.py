"""Detect a call into an environment or a plugin that does not return."""

import contextlib
import faulthandler
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_PLUGIN_MODULE_PREFIX = "rayprh_plugin_"
_MAX_SAMPLE_INTERVAL_SECONDS = 5.0
# Added to the timeout of a call that contains the GIL, because a large import also holds it for seconds.
GIL_GRACE_SECONDS = 60.0


class ExternalCall(NamedTuple):
    """A running call into an environment or a plugin.

    Attributes:
        entry_frame: The frame that rayprh's own code called. It identifies the call.
        description: The innermost plugin function, or else that of `entry_frame`, with its file and line.
    """

    entry_frame: FrameType
    description: str


def find_external_call(innermost_frame: FrameType) -> ExternalCall | None:
    """Return the environment or plugin call that a thread is in, given its `innermost_frame`.

    The result is None while a plugin, such as a solver, is calling back into the rest of rayprh.
    """
    plugin_frames, entry_frame = [], None
    for frame, _ in traceback.walk_stack(innermost_frame):
        module_name = str(frame.f_globals.get("__name__"))
        if module_name.startswith(_PLUGIN_MODULE_PREFIX):
            plugin_frames.append(entry_frame := frame)
        elif module_name.startswith("rayprh.envs"):
            entry_frame = frame
        elif module_name.startswith("rayprh."):
            break
    if entry_frame is None:
        return None
    frame = plugin_frames[0] if plugin_frames else entry_frame
    location = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
    return ExternalCall(entry_frame, f"{frame.f_code.co_qualname} ({location})")


@contextlib.contextmanager
def watch_external_calls(
    timeout_seconds: float, handle_timeout: Callable[[str, str], None], dump_path: Path
) -> Iterator[None]:
    """Sample the stack of every thread during the block.

    Args:
        timeout_seconds: The longest duration of one external call.
        handle_timeout: Called once, in the sampling thread, with the call's description and stack.
        dump_path: A call that contains the GIL blocks sampling. The stacks are then written to this file,
            and the process exits. The file is deleted if the block ends normally.
    """
    interval_seconds = min(_MAX_SAMPLE_INTERVAL_SECONDS, timeout_seconds / 4)
    has_ended = threading.Event()

    def sample_stacks() -> None:
        durations: dict[FrameType, float] = {}
        while True:
            faulthandler.dump_traceback_later(timeout_seconds + GIL_GRACE_SECONDS, file=dump_file, exit=True)
            if has_ended.wait(interval_seconds):
                return
            previous_durations, durations = durations, {}
            for frame in sys._current_frames().values():
                if call := find_external_call(frame):
                    duration = previous_durations.get(call.entry_frame, -interval_seconds) + interval_seconds
                    if duration >= timeout_seconds:
                        return handle_timeout(call.description, "".join(traceback.format_stack(frame)))
                    durations[call.entry_frame] = duration

    with dump_path.open("w") as dump_file:
        (thread := threading.Thread(target=sample_stacks, name="rayprh-watchdog", daemon=True)).start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()
            faulthandler.cancel_dump_traceback_later()
            dump_path.unlink(missing_ok=True)
