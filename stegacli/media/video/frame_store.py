"""Random access to decoded frames, which are stored in an unnamed temporary file instead of in memory."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from stegacli.errors import InputError
from stegacli.files.inputs import Input
from stegacli.media.image.image_io import Pixels, Size
from stegacli.media.video.playback import MAX_FRAME_SIDE

MAX_STORED_FRAMES = 20_000
MAX_STORED_BYTES = 16 * 10**9
SAMPLE_FRAME_COUNT = 12


class FrameSequence(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Pixels: ...


def sample_frame_indexes(frame_count: int) -> range:
    """Return at most `SAMPLE_FRAME_COUNT` evenly spaced indexes below `frame_count`."""
    return range(0, frame_count, math.ceil(frame_count / SAMPLE_FRAME_COUNT))


class FrameStore:
    """An append-only sequence of RGB frames of one size."""

    def __init__(self, source: Input, size: Size, expected_frame_count: int) -> None:
        """Create an empty store, or raise `InputError` if `expected_frame_count` frames would not fit."""
        width, height = size
        self.size = size
        self._frame_count = 0
        self._frame_bytes = 3 * width * height
        max_frame_count = 0
        if max(size) <= MAX_FRAME_SIDE:
            max_frame_count = min(MAX_STORED_FRAMES, MAX_STORED_BYTES // self._frame_bytes)
        if expected_frame_count > max_frame_count:
            raise InputError(
                f"{source}: has {expected_frame_count:,} frames, and the limit for one segment "
                f"at {width}×{height} is {max_frame_count:,}",
                "Scale it down, or fit shorter segments with --preset fast and --segment.",
            )
        required_bytes = expected_frame_count * self._frame_bytes
        if required_bytes > shutil.disk_usage(tempfile.gettempdir()).free:
            raise InputError(
                f"{source}: needs {required_bytes / 1e9:.1f} GB of temporary space",
                "Set TMPDIR to a larger disk.",
            )
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._frame_count

    def __getitem__(self, index: int) -> Pixels:
        if not 0 <= index < self._frame_count:
            raise IndexError(index)
        width, height = self.size
        frame = np.empty((height, width, 3), np.uint8)
        self._file.seek(index * self._frame_bytes)
        self._file.readinto(frame.data)
        return frame

    def extend(self, frames: Iterable[Pixels]) -> None:
        self._file.seek(self._frame_count * self._frame_bytes)
        for frame in frames:
            self._file.write(np.ascontiguousarray(frame).data)
            self._frame_count += 1
