"""Decoding of JPEG coefficients with the libjpeg that jpeglib bundles.

The Python API of jpeglib copies the image into a named temporary file, which would remain on disk if the
process were killed. Its C function is therefore called directly.
"""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stegacli.media.image.jpeg.scans import CoefficientBlocks
from stegacli.media.native_stderr import discard_native_stderr

LIBJPEG_VERSION = "turbo210"
MAX_COMPONENTS = 4


def decode_coefficients(
    data: bytes, block_counts: Sequence[tuple[int, int]]
) -> tuple[list[CoefficientBlocks], list[NDArray[np.float32]]] | None:
    """Return each component's blocks and quantization table, or None if libjpeg fails.

    `block_counts` has the block rows and columns of each component, and must match the header in `data`.
    """
    # The import is deferred, because few commands need it.
    import jpeglib
    from jpeglib._bind import CJpegLib

    planes = [np.zeros((*counts, 64), np.int16) for counts in block_counts]
    tables = np.zeros((MAX_COMPONENTS, 64), np.uint16)
    table_indexes = np.zeros(MAX_COMPONENTS, np.int16)
    unused_planes = [None] * (MAX_COMPONENTS - len(planes))
    buffers = [*(plane.ctypes for plane in planes), *unused_planes, tables.ctypes, table_indexes.ctypes]
    with _write_temporary_file(data) as path, discard_native_stderr(), jpeglib.version(LIBJPEG_VERSION):
        if not CJpegLib.get().read_jpeg_dct(os.fsencode(path), *buffers):
            return None
    return planes, [tables[index].astype(np.float32) for index in table_indexes[: len(planes)]]


@contextmanager
def _write_temporary_file(data: bytes) -> Iterator[str]:
    """Yield a path from which C code can read `data` once. The file is unnamed, except on Windows."""
    if sys.platform == "win32":
        with tempfile.TemporaryDirectory(prefix="stegacli-") as directory:
            path = Path(directory, "image.jpg")
            path.write_bytes(data)
            yield str(path)
        return
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        yield f"/dev/fd/{file.fileno()}"
