"""Temporary files for outputs. On Linux they have no name until the commit, so kill -9 leaves none behind."""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

RESERVED_DESCRIPTOR_COUNT = 512  # for inputs and libraries
SCRATCH_PREFIX = ".stegacli-"


class TemporaryFiles:
    """Temporary files, each on the file system of its target directory so that a rename is atomic."""

    def __init__(self) -> None:
        self._descriptors: dict[Path, int] = {}
        self._scratch_directories: dict[Path, Path] = {}
        self._name_count = 0

    def create_file(self, directory: Path) -> Path:
        """Return the path of a new empty file on the file system of `directory`."""
        if sys.platform == "linux" and _reserve_descriptors(len(self._descriptors) + 1):
            with suppress(OSError):  # not every file system supports O_TMPFILE
                descriptor = os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o666)
                path = Path(f"/proc/self/fd/{descriptor}")
                self._descriptors[path] = descriptor
                if path.exists():
                    return path
        path = self.allocate_name(directory)
        path.touch()
        return path

    def link_file(self, path: Path, directory: Path) -> Path:
        """Return a path, in the scratch directory, under which the finished file can be renamed."""
        if path not in self._descriptors:
            return path
        named_path = self.allocate_name(directory)
        try:
            # Passing any descriptor makes Python call linkat, which follows the link in /proc.
            os.link(path, named_path, src_dir_fd=self._descriptors[path])
        except OSError:
            shutil.copyfile(path, named_path)
            with suppress(PermissionError):
                shutil.copymode(path, named_path)
            sync_file(named_path)
        return named_path

    def allocate_name(self, directory: Path) -> Path:
        """Return an unused path in a private scratch directory inside `directory`."""
        if directory not in self._scratch_directories:
            scratch_directory = tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=directory)
            self._scratch_directories[directory] = Path(scratch_directory)
        self._name_count += 1
        return self._scratch_directories[directory] / str(self._name_count)

    def keep_scratch_directories(self) -> None:
        """Exclude the existing scratch directories from `delete_files`."""
        self._scratch_directories.clear()

    def delete_files(self) -> None:
        while self._descriptors:
            _, descriptor = self._descriptors.popitem()
            os.close(descriptor)
        for scratch_directory in self._scratch_directories.values():
            shutil.rmtree(scratch_directory, ignore_errors=True)
        self._scratch_directories.clear()


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sync_directory(path: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a directory
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _reserve_descriptors(descriptor_count: int) -> bool:
    """Raise the soft limit on open files if needed. Return whether `descriptor_count` fit under it."""
    if sys.platform != "linux":
        return False
    import resource

    required_limit = descriptor_count + RESERVED_DESCRIPTOR_COUNT
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit < required_limit <= hard_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (required_limit, hard_limit))
    return required_limit <= hard_limit
