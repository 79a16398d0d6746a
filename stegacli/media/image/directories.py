"""Recursive listing of the image files in a directory."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from stegacli.errors import InputError
from stegacli.media.image.image_io import IMAGE_SUFFIXES
from stegacli.progress import Progress

IGNORED_NAMES = {"thumbs.db", "desktop.ini", "__macosx"}


def list_image_paths(
    directory: Path, progress: Progress, suffixes: Collection[str] = IMAGE_SUFFIXES
) -> list[Path]:
    """Return the files under `directory` that have one of `suffixes`, with 2.png before 10.png.

    Other files and symbolic links to directories are reported to `progress` as skipped.
    """
    image_paths: list[Path] = []
    skipped_paths: list[Path] = []
    for parent, directory_names, file_names in os.walk(directory, onerror=raise_directory_error):
        directory_names[:] = filter(is_user_content, directory_names)
        for name in directory_names:
            path = Path(parent, name)
            if path.is_symlink():
                skipped_paths.append(path)
        for name in filter(is_user_content, file_names):
            path = Path(parent, name)
            if path.suffix.lower() in suffixes and path.is_file():
                image_paths.append(path)
            else:
                skipped_paths.append(path)
    if not image_paths:
        raise InputError(
            f"{directory}: holds no images", "Image files need a suffix such as .png, .jpg or .heic."
        )
    if skipped_paths:
        remainder = f" and {len(skipped_paths) - 1} more" if len(skipped_paths) > 1 else ""
        progress.note(f"Skipped, as not an image: {min(skipped_paths)}{remainder}.")
    return sorted(image_paths, key=_get_natural_sort_key)


def is_user_content(name: str) -> bool:
    """Return whether `name` is neither hidden nor a metadata file of an operating system."""
    return not name.startswith(".") and name.lower() not in IGNORED_NAMES


def _get_natural_sort_key(path: Path) -> tuple[list[int | str], Path]:
    # The capturing group puts the digit runs at the odd indexes.
    tokens = re.split("([0-9]+)", path.as_posix().casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], path


def raise_directory_error(error: OSError) -> None:
    """Raise `error` as an `InputError`. This is the `onerror` callback for `os.walk`."""
    raise InputError(f"{error.filename}: {error.strerror}", "Check the permissions.") from error
