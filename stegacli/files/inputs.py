"""Opening inputs, which may be a path, - for stdin, bytes, or a binary file object."""

import hashlib
import io
import os
import sys
import tempfile
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

from stegacli.calls import get_current_call, get_file_id
from stegacli.errors import InputError, convert_os_error

PathLike = str | os.PathLike[str]
InputSource = PathLike | bytes | IO[bytes]
Spool = IO[bytes] | bytes  # a copy of an input: a temporary file, or bytes if the input is secret

STDIO_PATH = "-"
MAX_PIPED_BYTES = 16 << 30
MAX_SECRET_PIPED_BYTES = MAX_PIPED_BYTES // 16
COPY_CHUNK_BYTES = 1 << 20


def to_path_list(paths: PathLike | Iterable[PathLike]) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def get_source_name(source: InputSource, default_name: str = STDIO_PATH) -> str:
    """Return the path, or the name of a file object if that has a suffix, or else `default_name`."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    is_binary_file = hasattr(source, "seekable") and not isinstance(source, io.TextIOBase)
    if not isinstance(source, bytes) and not is_binary_file:
        raise InputError(
            f"{type(source).__name__} is neither a path nor a binary file",
            'Open a file with "b" in its mode.',
        )
    name = getattr(source, "name", None)
    if isinstance(name, str) and Path(name).suffix:
        return name
    return default_name


@dataclass(frozen=True)
class Input:
    """A file or directory that exists and can be read repeatedly. A file is not empty."""

    path: Path
    spool: Spool | None = None  # if set, it holds the content, and `path` is only a display name
    page_index: int | None = None  # in a multi-image file; None selects the image that a viewer shows

    def __post_init__(self) -> None:
        if self.spool is None:
            with suppress(OSError):  # the error is reported when the file is opened
                get_current_call().input_file_ids.add(get_file_id(self.path.stat()))

    @classmethod
    def from_source(
        cls, source: InputSource, *, is_secret: bool = False, default_name: str = "data"
    ) -> "Input":
        """Validate `source`, and spool it unless it is on disk. With `is_secret`, the spool is in memory."""
        name = get_source_name(source, default_name)
        path = Path("stdin" if name == STDIO_PATH else name)
        try:
            if isinstance(source, str | os.PathLike):
                spool = _spool_if_pipe(name, is_secret)
            elif isinstance(source, bytes):
                spool = _spool_file_object(io.BytesIO(source), is_secret)
            else:
                spool = _spool_file_object(source, is_secret)
            input_file = cls(path, spool)
            if not input_file.is_directory and not input_file.read_prefix(1):
                raise InputError(f"{input_file}: is empty", "Copy or download it again.")
        except OSError as error:
            raise convert_os_error(path, error) from error
        return input_file

    def __str__(self) -> str:
        return str(self.path)

    @property
    def is_directory(self) -> bool:
        return self.spool is None and self.path.is_dir()

    @property
    def readable_path(self) -> str:
        """A path for libraries that cannot read a file object. An in-memory spool has none."""
        assert not isinstance(self.spool, bytes)
        return str(self.path) if self.spool is None else f"/dev/fd/{self.spool.fileno()}"

    def compute_digest(self) -> bytes:
        """Return the SHA-256 digest of the content."""
        with self.open() as file:
            return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").digest()

    def open(self) -> BinaryIO:
        if self.spool is None:
            return self.path.open("rb")
        if isinstance(self.spool, bytes):
            return io.BytesIO(self.spool)
        return io.BufferedReader(_SpoolReader(self.spool))

    def read_prefix(self, byte_count: int) -> bytes:
        with self.open() as file:
            return file.read(byte_count)

    def get_size(self) -> int:
        """Return the size in bytes."""
        with self.open() as file:
            return file.seek(0, os.SEEK_END)


class _SpoolReader(io.RawIOBase):
    """A reader with its own position, so that video and audio reads from one spool can be interleaved."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._spool.seek(self._position)
        self._position = self._spool.seek(offset, whence)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._spool.seek(self._position)
        data = self._spool.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _open_stdin() -> AbstractContextManager[BinaryIO]:
    """Return stdin in a context manager that does not close it."""
    if sys.stdin is None or sys.stdin.isatty():
        state = "closed" if sys.stdin is None else "a terminal"
        raise InputError(f"stdin is {state}", "Pipe a file in, or give its path.")
    return nullcontext(sys.stdin.buffer)


def _spool_if_pipe(name: str, is_secret: bool) -> Spool | None:
    """Return the spool of stdin or of a named pipe, which is read once per call. Otherwise return None."""
    pipe_spools = get_current_call().pipe_spools
    if name in pipe_spools:
        return pipe_spools[name]
    if name != STDIO_PATH and not Path(name).is_fifo():
        return None
    with _open_stdin() if name == STDIO_PATH else Path(name).open("rb") as pipe:
        pipe_spools[name] = _copy_to_spool(pipe, is_secret)
    return pipe_spools[name]


def _spool_file_object(file: IO[bytes], is_secret: bool) -> Spool:
    """Copy a seekable `file` from its start. Any other is read once per call."""
    if file.seekable():
        file.seek(0)
        return _copy_to_spool(file, is_secret)
    pipe_spools = get_current_call().pipe_spools
    if id(file) not in pipe_spools:
        pipe_spools[id(file)] = _copy_to_spool(file, is_secret)
    return pipe_spools[id(file)]


def _copy_to_spool(stream: IO[bytes], is_secret: bool) -> Spool:
    # The stream may be a regular file that a shell or the caller opened, which no output may replace.
    with suppress(OSError):
        get_current_call().input_file_ids.add(get_file_id(os.fstat(stream.fileno())))
    spool: IO[bytes] = io.BytesIO() if is_secret else tempfile.TemporaryFile()  # noqa: SIM115
    max_bytes = MAX_SECRET_PIPED_BYTES if is_secret else MAX_PIPED_BYTES
    while chunk := stream.read(COPY_CHUNK_BYTES):
        spool.write(chunk)
        if spool.tell() > max_bytes:
            raise InputError(f"the pipe holds more than {max_bytes >> 30} GB", "Give a file path instead.")
    spool.flush()
    return spool.getvalue() if isinstance(spool, io.BytesIO) else spool
