"""Output destinations, which are validated before work starts. transaction.py writes to them."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from stegacli.calls import get_current_call, get_file_id
from stegacli.errors import InputError
from stegacli.files.inputs import STDIO_PATH, PathLike, get_source_name
from stegacli.files.paths import MAX_NAME_BYTES
from stegacli.files.secret_files import MAX_KEY_BYTES, SecretType, identify_key_or_store
from stegacli.files.suffixes import MODEL_SUFFIX, check_suffix

OutputDestination = PathLike | IO[bytes]

OTHER_OUTPUT_HINT = "Name another output."


@dataclass(frozen=True)
class Output:
    """A writable destination: `path` if it is set, otherwise `file`, otherwise stdout."""

    path: Path | None
    force: bool = False
    replaceable_secret: SecretType | None = None  # otherwise not even `force` replaces a key or a store
    file: IO[bytes] | None = None

    @classmethod
    def from_destination(
        cls,
        destination: OutputDestination,
        force: bool,
        *,
        is_text: bool = False,
        replaceable_secret: SecretType | None = None,
    ) -> "Output":
        """Validate a path, - for stdout, or a binary file. Only with `is_text` may stdout be a terminal."""
        if not isinstance(destination, str | os.PathLike):
            _check_file_object(destination)
            return cls(None, file=destination)
        if os.fspath(destination) == STDIO_PATH:
            _check_stdout(is_text)
            return cls(None)
        path = Path(destination)
        _check_file_path(path)
        output = cls(path, force, replaceable_secret)
        output.check_overwrite()
        directory = find_existing_parent(path)
        if not directory.is_dir() or not os.access(directory, os.W_OK | os.X_OK):
            raise InputError(f"{path}: cannot write in {directory}", OTHER_OUTPUT_HINT)
        return output

    @classmethod
    def for_model(cls, destination: OutputDestination, force: bool) -> "Output":
        """Validate the destination of a model, including its suffix."""
        hint = f"Use the suffix {MODEL_SUFFIX}. stegacli render makes a video of a model."
        check_suffix(get_source_name(destination), "a model", [MODEL_SUFFIX], hint)
        return cls.from_destination(destination, force)

    @classmethod
    def from_relative_path(cls, directory: Path, relative_path: str, force: bool) -> "Output":
        """Validate an output that must resolve to a location inside `directory`."""
        path = directory / relative_path
        if not path.parent.resolve().is_relative_to(directory.resolve()):
            raise InputError(
                f"{path}: a symbolic link resolves it outside {directory}", "Name another directory with -o."
            )
        return cls.from_destination(path, force)

    def __str__(self) -> str:
        if self.path:
            return str(self.path)
        if self.file:
            return get_source_name(self.file, "the output")
        return "stdout"

    def write_stream(self, content: IO[bytes]) -> None:
        """Copy `content` to an output that has no path."""
        stream = self.file or sys.stdout.buffer
        shutil.copyfileobj(content, stream)
        stream.flush()

    def check_overwrite(self) -> None:
        """Reject an existing file unless `force` is set, and a key, receipt store or input in any case."""
        if self.path is None:
            return
        self._reject_secret(self.path)
        if not os.path.lexists(self.path):
            return
        if self.path.is_file() and get_file_id(self.path.stat()) in get_current_call().input_file_ids:
            raise InputError(f"{self.path}: is also an input", OTHER_OUTPUT_HINT)
        if not self.force:
            raise InputError(f"{self.path}: already exists", "Name another output, or move that file away.")

    def _reject_secret(self, path: Path) -> None:
        prefix = b""
        if path.is_file():
            with path.open("rb") as file:  # an Input would register the path as an input of this call
                prefix = file.read(MAX_KEY_BYTES)
        secret_type = identify_key_or_store(path, prefix)
        if secret_type is self.replaceable_secret:
            return
        if secret_type is SecretType.KEY:
            raise InputError(f"{path}: is a key, and data encrypted with it would be lost", OTHER_OUTPUT_HINT)
        if secret_type is SecretType.STORE:
            raise InputError(f"{path}: is {secret_type}, which is needed to trace copies", OTHER_OUTPUT_HINT)


def is_directory_destination(destination: OutputDestination) -> bool:
    """Return whether `destination` is an existing directory, has no suffix, or ends in a separator."""
    name = get_source_name(destination)
    if name == STDIO_PATH:
        return False
    path = Path(name)
    # Unlike Path.is_dir, os.path.isdir does not raise for a name that is too long.
    return os.path.isdir(path) or not path.suffix or name.endswith(("/", os.sep))  # noqa: PTH112


def resolve_parent(path: Path) -> Path:
    """Resolve all but the last component, because a symbolic link there is replaced, not followed."""
    return path.parent.resolve() / path.name


def find_existing_parent(path: Path) -> Path:
    """Return the nearest ancestor of `path` that exists."""
    ancestors = (path.parent, *path.absolute().parents)
    return next(ancestor for ancestor in ancestors if ancestor.exists())


def _check_file_object(file: IO[bytes]) -> None:
    get_source_name(file)  # raises InputError for a text file or an unsupported type
    if isinstance(file, bytes) or not file.writable():
        raise InputError("the output cannot be written to", 'Give a path, or a file opened with "wb".')


def _check_stdout(is_text: bool) -> None:
    if sys.stdout is None:
        raise InputError("stdout is closed", "Name a file with -o.")
    if sys.stdout.isatty() and not is_text:
        raise InputError("stdout is a terminal, and the output is binary", "Redirect it, or use -o.")


def _check_file_path(path: Path) -> None:
    if any(len(os.fsencode(name)) > MAX_NAME_BYTES for name in path.parts):
        raise InputError(
            f"{path}: the name has more than {MAX_NAME_BYTES} bytes", "Name a shorter output with -o."
        )
    if path.is_dir():
        raise InputError(f"{path}: is a directory", "Name a file.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: is not a regular file", "Name a file, or - for stdout.")
