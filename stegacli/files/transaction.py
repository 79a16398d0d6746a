"""The output transaction: all outputs of a command appear whole, or none does and no file is lost."""

import io
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Self

from stegacli.calls import get_current_call
from stegacli.errors import InputError
from stegacli.files.outputs import Output, find_existing_parent, resolve_parent
from stegacli.files.signals import SignalDeferral
from stegacli.files.temporary_files import TemporaryFiles, sync_directory, sync_file


class OutputRole(Enum):
    """Files are published in this order. Only outputs are rolled back, and only they are reported."""

    PREREQUISITE = auto()  # a file that outputs depend on: a key, a receipt or a checkpoint
    OUTPUT = auto()
    CONFIRMATION = auto()  # a file which records that all outputs were published


@dataclass(frozen=True)
class _StagedFile:
    output: Output
    path: Path
    role: OutputRole
    temporary_path: Path
    temporary_directory: Path


class OutputTransaction:
    """A context manager that commits if its block raises no exception.

    A replaced file has a backup until the commit ends. Where the file system has hard links, its path holds
    either the old file or the new one at every instant.
    """

    def __init__(self) -> None:
        self._temporary_files = TemporaryFiles()
        self._files: dict[Path, _StagedFile] = {}  # by resolved path
        self._streams: dict[Output, Path | bytes] = {}
        self._empty_directories: list[Path] = []
        self._undo_steps: list[Callable[[], object]] = []
        self._published_inodes: set[tuple[int, int]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._prepare_commit()
                self._commit()
        finally:
            with SignalDeferral():
                self._temporary_files.delete_files()

    def add_file(
        self, output: Output, role: OutputRole = OutputRole.OUTPUT, *, is_secret: bool = False
    ) -> Path:
        """Return the temporary path to which the caller writes the content of `output`."""
        if output.path is None:
            temporary_path = self._temporary_files.create_file(Path(tempfile.gettempdir()))
            self._streams[output] = temporary_path
            return temporary_path
        resolved_path = resolve_parent(output.path)
        if resolved_path in self._files:
            raise _create_duplicate_error(output.path)
        directory = find_existing_parent(output.path)
        temporary_path = self._temporary_files.create_file(directory)
        if is_secret:
            with suppress(PermissionError):  # FAT has no modes
                temporary_path.chmod(0o600)
        self._files[resolved_path] = _StagedFile(output, output.path, role, temporary_path, directory)
        return temporary_path

    def add_bytes(
        self, output: Output, data: bytes, role: OutputRole = OutputRole.OUTPUT, *, is_secret: bool = False
    ) -> None:
        """Stage `data` as the content of `output`. If `output` is a stream, `data` stays in memory."""
        if output.path is None:
            self._streams[output] = data
        else:
            self.add_file(output, role, is_secret=is_secret).write_bytes(data)

    def add_empty_directory(self, path: Path) -> None:
        self._empty_directories.append(path)

    def discard_output(self, output: Output) -> None:
        if output.path is None:
            del self._streams[output]
        else:
            del self._files[resolve_parent(output.path)]

    def _prepare_commit(self) -> None:
        """Run the slow steps, which change no output and may be interrupted."""
        for file in self._files.values():
            sync_file(file.temporary_path)
        for file in self._files.values():
            if file.role is OutputRole.OUTPUT:
                file.output.check_overwrite()  # the file may have been created since the first check

    def _commit(self) -> None:
        with SignalDeferral() as deferral:
            try:
                self._publish_files(OutputRole.PREREQUISITE)
                self._undo_steps.clear()
                self._publish_files(OutputRole.OUTPUT)
                for directory in self._empty_directories:
                    self._create_directory(directory)
                if self._streams:
                    with deferral.allow_signals():
                        self._write_streams()
                self._publish_files(OutputRole.CONFIRMATION)
            except BaseException:
                self._roll_back()
                raise
            else:
                get_current_call().written_paths.extend(
                    file.path for file in self._select_files(OutputRole.OUTPUT)
                )
            finally:
                # A deferred signal may terminate the process as soon as the block ends.
                self._temporary_files.delete_files()

    def _select_files(self, role: OutputRole) -> list[_StagedFile]:
        return [file for file in self._files.values() if file.role is role]

    def _publish_files(self, role: OutputRole) -> None:
        """Publish the files that have `role`. All are linked first, to minimize the time between renames."""
        files = self._select_files(role)
        named_paths = [
            self._temporary_files.link_file(file.temporary_path, file.temporary_directory) for file in files
        ]
        for file, named_path in zip(files, named_paths, strict=True):
            self._create_directory(file.path.parent)
            if file.output.force and os.path.lexists(file.path):
                self._replace_file(file, named_path)
            else:
                self._create_file(file, named_path)
            self._published_inodes.add(_get_inode(file.path))
        for directory in {file.path.parent for file in files}:
            sync_directory(directory)

    def _create_directory(self, directory: Path) -> None:
        if directory.is_dir():
            return
        self._create_directory(directory.parent)
        self._undo_steps.append(partial(_delete_empty_directory, directory))
        directory.mkdir(exist_ok=True)

    def _create_file(self, file: _StagedFile, named_path: Path) -> None:
        """Publish a new file. Without `force`, never replace one that another process has just created."""
        self._undo_steps.append(partial(_delete_inode, file.path, _get_inode(named_path)))
        try:
            try:
                os.link(named_path, file.path)
            except OSError:
                # FAT has no hard links, so the name is claimed first.
                file.path.touch(0o600, exist_ok=False)
                self._undo_steps.append(partial(file.path.unlink, missing_ok=True))
                named_path.replace(file.path)
        except FileExistsError:
            if file.output.force:
                self._replace_file(file, named_path)
            else:
                file.output.check_overwrite()
                raise

    def _replace_file(self, file: _StagedFile, named_path: Path) -> None:
        device, inode = _get_inode(file.path)  # the inode is 0 where a file system has none
        if inode and (device, inode) in self._published_inodes:  # the file system ignores case
            raise _create_duplicate_error(file.path)
        if file.path.is_dir() and not file.path.is_symlink():
            raise InputError(f"{file.path}: is a directory", "Name a file.")
        if file.role is OutputRole.OUTPUT:
            self._back_up_file(file)
        named_path.replace(file.path)

    def _back_up_file(self, file: _StagedFile) -> None:
        """Back up `file` under its own name, so that a user can identify the backup after kill -9."""
        backup_directory = self._temporary_files.allocate_name(file.temporary_directory)
        backup_directory.mkdir()
        backup_path = backup_directory / file.path.name
        self._undo_steps.append(partial(_restore_backup, backup_path, file.path))
        try:
            os.link(file.path, backup_path, follow_symlinks=False)
        except (OSError, NotImplementedError):
            file.path.replace(backup_path)

    def _write_streams(self) -> None:
        for output, content in self._streams.items():
            with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
                output.write_stream(file)

    def _roll_back(self) -> None:
        """Attempt every undo step. If any fails, keep the backups."""
        errors = []
        while self._undo_steps:
            try:
                self._undo_steps.pop()()
            except OSError as error:
                errors.append(error)
        if errors:
            self._temporary_files.keep_scratch_directories()
            raise InputError(
                f"{errors[0].filename}: the outputs could not be rolled back: {errors[0].strerror}",
                "Some outputs are new. The files that they replaced are in .stegacli-* beside them.",
            ) from errors[0]


@contextmanager
def stage_output(output: Output) -> Iterator[Path]:
    """Yield the temporary path of a transaction with one output."""
    with OutputTransaction() as transaction:
        yield transaction.add_file(output)


def write_outputs(
    contents: Mapping[Output, bytes], role: OutputRole = OutputRole.OUTPUT, *, is_secret: bool = False
) -> None:
    """Write all of `contents` in one transaction. With `is_secret`, files get mode 0600."""
    with OutputTransaction() as transaction:
        for output, data in contents.items():
            transaction.add_bytes(output, data, role, is_secret=is_secret)


def reject_duplicate_outputs(outputs: Iterable[Output]) -> None:
    """Check for duplicate paths before work starts, for a command that stages its outputs incrementally."""
    seen_paths = set()
    for output in outputs:
        if output.path is None:
            continue
        resolved_path = resolve_parent(output.path)
        if resolved_path in seen_paths:
            raise _create_duplicate_error(output.path)
        seen_paths.add(resolved_path)


def _create_duplicate_error(path: Path) -> InputError:
    return InputError(
        f"{path}: two outputs have this name", "Give each input once, and rename inputs that share a name."
    )


def _get_inode(path: Path) -> tuple[int, int]:
    """Return the device and inode numbers of `path`, without following a symbolic link."""
    status = path.lstat()
    return status.st_dev, status.st_ino


def _delete_inode(path: Path, inode: tuple[int, int]) -> None:
    """Delete `path` only if it still refers to `inode`."""
    if os.path.lexists(path) and _get_inode(path) == inode:
        path.unlink()


def _delete_empty_directory(directory: Path) -> None:
    with suppress(OSError):  # another process may have put a file there
        directory.rmdir()


def _restore_backup(backup_path: Path, path: Path) -> None:
    if os.path.lexists(backup_path):
        backup_path.replace(path)
