"""Write scalars as TensorBoard event files.

TensorBoard's client libraries import torch, which the driver otherwise never loads. An event file is a
sequence of checksummed TFRecords, each holding one `Event` protocol buffer.
"""

import re
import struct
import time
import uuid
from collections.abc import Mapping
from pathlib import Path

from rayprh.stages.job import Job

_CRC32C_POLYNOMIAL = 0x82F63B78


def _compute_crc_table_entry(value: int) -> int:
    for _ in range(8):
        value = (value >> 1) ^ (_CRC32C_POLYNOMIAL * (value & 1))
    return value


_CRC_TABLE = [_compute_crc_table_entry(byte) for byte in range(256)]


def _compute_masked_crc(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)


def _encode_bytes_field(field_number: int, data: bytes) -> bytes:
    return bytes([field_number << 3 | 2]) + _encode_varint(len(data)) + data


def _encode_event(step: int, payload: bytes) -> bytes:
    """Return the record of an `Event` with `wall_time` (field 1), `step` (field 2) and `payload`."""
    event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _encode_varint(step) + payload
    header = struct.pack("<Q", len(event))
    return header + _compute_masked_crc(header) + event + _compute_masked_crc(event)


def _encode_summary(scalars: Mapping[str, float]) -> bytes:
    """Return `Event.summary` (field 5): each `value` (1) has a `tag` (1) and a `simple_value` (2)."""
    values = (
        _encode_bytes_field(1, name.encode()) + b"\x15" + struct.pack("<f", max(-3e38, min(value, 3e38)))
        for name, value in scalars.items()
    )
    return _encode_bytes_field(5, b"".join(_encode_bytes_field(1, value) for value in values))


class TensorBoardWriter:
    """Writes one TensorBoard run per artifact, in `directory`/STAGE/LABEL-KEY."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._paths: dict[str, Path] = {}

    def write_metrics(self, job: Job, step: int, metrics: Mapping[str, float]) -> None:
        """Append the `metrics` of `job` at the optimizer `step`."""
        data = _encode_event(step, _encode_summary(metrics))
        if job.key not in self._paths:
            label = re.sub(r"[^\w.=,-]+", "_", (job.continues or job).label, flags=re.ASCII)[:160]
            (directory := self._directory / job.stage.name / f"{label}-{job.key[:8]}").mkdir(
                parents=True, exist_ok=True
            )
            self._paths[job.key] = (
                directory / f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:8]}"
            )
            data = _encode_event(0, _encode_bytes_field(3, b"brain.Event:2")) + data  # `file_version`.
        with self._paths[job.key].open("ab") as file:
            file.write(data)

    def close(self) -> None:
        """Do nothing: no file stays open."""
