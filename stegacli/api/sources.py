"""Input classification for `sign`: which files can be marked, and why the others cannot."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from stegacli.errors import InputError
from stegacli.files.inputs import Input
from stegacli.files.secret_files import identify_secret
from stegacli.files.suffixes import VIDEO_SUFFIXES
from stegacli.media.image.directories import is_user_content, raise_directory_error
from stegacli.media.image.image_io import (
    IMAGE_SUFFIXES,
    is_still_image,
    read_image_metadata,
    reject_hdr_image,
)
from stegacli.media.image.unsupported import reject_unsupported_format
from stegacli.media.video.reader import open_video
from stegacli.progress import NO_PROGRESS
from stegacli.schemes.fingerprint.reference import MIN_SOURCE_SIDE

# An `unmarkable` file is delivered only on request, and an `excluded` file never.
SourceType = Literal["photo", "video", "unmarkable", "excluded"]
NOT_MEDIA_REASON = "it is not an image or a video"
TOO_SMALL_REASON = "it is too small"


@dataclass(frozen=True)
class SourceFile:
    source: Input
    relative_path: Path  # relative to the source directory
    source_type: SourceType
    unmarked_reason: str = ""


def classify_sources(source: Input, output_directory: Path) -> Iterator[SourceFile]:
    """Classify the file `source`, or every entry under the directory `source` except `output_directory`."""
    if not source.is_directory:
        yield _classify_named_file(source)
        return
    resolved_output_directory = output_directory.resolve()
    for parent, directory_names, file_names in os.walk(source.path, onerror=raise_directory_error):
        included_directory_names = []
        for name in sorted(file_names) + sorted(directory_names):
            path = Path(parent, name)
            relative_path = path.relative_to(source.path)
            if path.is_dir() and path.resolve() == resolved_output_directory:
                continue
            if exclusion_reason := _find_exclusion_reason(path):
                yield SourceFile(Input(path), relative_path, "excluded", exclusion_reason)
            elif path.is_dir():
                included_directory_names.append(name)
            else:
                yield _classify_file(Input(path), relative_path, _get_type_from_suffix(path))
        directory_names[:] = included_directory_names


def find_image_limitation(source: Input) -> str:
    """Return why the image `source` cannot be marked, or an empty string."""
    metadata = read_image_metadata(source)
    if min(metadata.size) < MIN_SOURCE_SIDE:
        return TOO_SMALL_REASON
    if metadata.is_animated:
        return "it is animated"
    if metadata.page_count > 1:
        return "it has several pages"
    return ""


def _find_exclusion_reason(path: Path) -> str:
    """Return why `path` must never be delivered, or an empty string."""
    # Hidden files often hold unmarked thumbnails or earlier versions.
    if not is_user_content(path.name):
        return "it is hidden"
    # A link can point to any of the user's files.
    if path.is_symlink():
        return "it is a symbolic link"
    if path.is_dir():
        return ""
    if not path.is_file():
        return "it is not a regular file"
    secret_type = identify_secret(Input(path))
    return f"it is {secret_type}" if secret_type else ""


def _get_type_from_suffix(path: Path) -> SourceType:
    """Classify `path` by suffix, not by content, which leaves out a camera's proxies and thumbnails."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return "photo"
    if suffix in VIDEO_SUFFIXES:
        return "video"
    return "unmarkable"


def _classify_named_file(source: Input) -> SourceFile:
    """Classify a file that the user named explicitly. Raise InputError for a secret or unsupported file."""
    if secret_type := identify_secret(source):
        raise InputError(f"{source}: is {secret_type}, which is never delivered", "Leave it out.")
    reject_unsupported_format(source)
    relative_path = Path(source.path.name)
    if is_still_image(source):
        return _classify_file(source, relative_path, "photo")
    source_type = _get_type_from_suffix(relative_path)
    is_piped = source.spool is not None
    if is_piped and source_type != "photo":
        source_type = "video"
    return _classify_file(source, relative_path, source_type)


def _classify_file(source: Input, relative_path: Path, expected_type: SourceType) -> SourceFile:
    """Classify `source` as `expected_type`, or as unmarkable if it cannot be marked as that type."""
    try:
        unmarked_reason = _find_limitation(source, expected_type)
    except InputError as error:
        cause = str(error).removeprefix(f"{source}: ")
        unmarked_reason = cause if cause.startswith(("it ", "its ")) else f"it {cause}"
    source_type = "unmarkable" if unmarked_reason else expected_type
    return SourceFile(source, relative_path, source_type, unmarked_reason)


def _find_limitation(source: Input, source_type: SourceType) -> str:
    reject_unsupported_format(source)
    if source_type == "photo":
        reject_hdr_image(source)
        return find_image_limitation(source)
    if source_type == "video":
        frame_size = open_video(source, NO_PROGRESS).metadata.size
        return TOO_SMALL_REASON if min(frame_size) < MIN_SOURCE_SIDE else ""
    return NOT_MEDIA_REASON
