"""Videos and encoded images as uint8 arrays (N, H, W, 3) that are decoded on demand."""

import io
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rayprh.data.formats.base import translate_read_errors
from rayprh.errors import InputError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
VIDEO_SUFFIXES = (".mp4", ".mkv", ".webm", ".avi", ".mov", ".m4v")
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP")


def _decode_image(source: Any) -> np.ndarray:
    origin = source if isinstance(source, Path) else "an encoded frame"
    with (
        translate_read_errors(origin),
        Image.open(
            source if isinstance(source, Path) else io.BytesIO(bytes(source)), "r", _IMAGE_FORMATS
        ) as image,
    ):
        if image.mode.startswith(("I", "F")):
            raise InputError(f"{origin} has mode {image.mode}; expected 8 bits per channel")
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


class ImageArray:
    """`length` images, which `read_images(start, stop)` returns as paths or as encoded bytes."""

    dtype = np.dtype(np.uint8)

    def __init__(self, length: int, read_images: Callable[[int, int], Iterable[Any]]) -> None:
        self._read_images = read_images
        self.shape = (length, *_decode_image(next(iter(read_images(0, 1)))).shape)

    @classmethod
    def from_files(cls, paths: Sequence[Path]) -> "ImageArray":
        """Return the images in the files `paths`."""
        return cls(len(paths), lambda start, stop: paths[start:stop])

    def __getitem__(self, index: tuple[slice]) -> np.ndarray:
        frames = []
        for row, source in enumerate(self._read_images(index[0].start, index[0].stop), index[0].start):
            try:
                frames.append(_decode_image(source))
            except InputError as error:  # The caller adds the file and episode.
                raise ValueError(f"row {row}: {error.__cause__ or error}") from error
            if frames[-1].shape != self.shape[1:]:
                raise ValueError(f"row {row} has shape {frames[-1].shape}, and row 0 {self.shape[1:]}")
        return np.stack(frames)


def wrap_encoded_images(array: Any) -> Any:
    """Return an `ImageArray` if each row of `array` is a JPEG or PNG file, and otherwise `array`."""
    has_byte_rows = (len(array.shape) == 1 and array.dtype.kind in "OSV") or (
        len(array.shape) == 2 and array.dtype == np.uint8
    )
    if has_byte_rows and array.shape[0] and not getattr(array, "is_pickled", False):
        first_row = array[(slice(0, 1),)][0]
        if isinstance(first_row, bytes | np.ndarray | np.void) and bytes(first_row).startswith(
            _IMAGE_SIGNATURES
        ):
            return ImageArray(array.shape[0], lambda start, stop: array[(slice(start, stop),)])
    return array


class VideoArray:
    """The frames of a video file. Reading in ascending order decodes each frame once.

    Args:
        path: The video file.
        shape: The shape of the array. By default, that of all frames in the file.
        start_seconds: The timestamp of the first frame, in a file that contains several episodes.

    Raises:
        InputError: The file is missing or is not a video.
    """

    dtype = np.dtype(np.uint8)

    def __init__(self, path: Path, shape: tuple[int, ...] | None = None, start_seconds: float = 0.0) -> None:
        self.shape, self._path, self._start_seconds = shape or read_video_shape(path), path, start_seconds
        self._frames: Generator[np.ndarray, None, None] | None = None
        self._next_row = 0

    def __getitem__(self, index: tuple[slice]) -> np.ndarray:
        start, stop = index[0].start, index[0].stop
        if self._frames is None or start < self._next_row:
            self._frames, self._next_row = _decode_video(self._path, self._start_seconds), 0
        frames = list(itertools.islice(self._frames, start - self._next_row, stop - self._next_row))
        self._next_row = stop
        if len(frames) < stop - start:
            raise ValueError(f"{self._path} has fewer than the expected {self.shape[0]} frames")
        return np.stack(frames)


def read_video_shape(path: Path) -> tuple[int, ...]:
    """Return (frames, height, width, 3) without decoding. Raises `InputError` if `path` is not a video."""
    import av

    with translate_read_errors(path), path.open("rb") as file, av.open(file, "r") as container:
        stream = container.streams.video[0]
        frame_count = sum(1 for packet in container.demux(stream) if packet.size and not packet.is_discard)
        return frame_count, stream.cctx.height, stream.cctx.width, 3


def _decode_video(path: Path, start_seconds: float) -> Generator[np.ndarray, None, None]:
    import av

    with path.open("rb") as file, av.open(file, "r") as container:
        stream = container.streams.video[0]
        frames = container.decode(stream)
        if start_seconds:
            assert stream.time_base is not None
            container.seek(round(start_seconds / stream.time_base), stream=stream)
            threshold = start_seconds - 0.5 / float(stream.average_rate or 1000)  # Half a frame earlier.
            frames = itertools.dropwhile(lambda frame: (frame.time or 0) < threshold, frames)
        # One reformatter for all frames: each frame would otherwise initialize a new instance.
        reformatter = av.video.reformatter.VideoReformatter()
        for frame in frames:
            yield reformatter.reformat(frame, format="rgb24").to_ndarray()
