"""The names under which hidden images are stored in a decoder and written on extraction."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import PurePosixPath

from stegacli.files.inputs import Input
from stegacli.files.paths import MAX_NAME_BYTES, PathSet, is_safe_relative_path
from stegacli.files.suffixes import VIDEO_SUFFIXES
from stegacli.media.image.directories import list_image_paths
from stegacli.media.image.image_io import IMAGE_SUFFIXES, read_image_metadata
from stegacli.media.image.in_memory import ImageLike, create_image_input, normalize_image_list
from stegacli.progress import Progress

# Control characters, surrogates (undecodable bytes), and the Windows drive and path separators.
UNSAFE_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\\:]")
# The remainder of a file name is reserved for a number and a suffix.
MAX_STEM_BYTES = MAX_NAME_BYTES - 16
MAX_RETAINED_SUFFIX_LENGTH = 6


@dataclass(frozen=True)
class NamedImage:
    source: Input
    # The input's file name, or its path relative to the input directory.
    name: str

    @property
    def is_video(self) -> bool:
        return self.source.path.suffix.lower() in VIDEO_SUFFIXES

    @property
    def is_animated(self) -> bool:
        return self.is_video or read_image_metadata(self.source).is_animated


def find_named_images(
    inputs: ImageLike | Iterable[ImageLike], progress: Progress, include_videos: bool = False
) -> list[NamedImage]:
    """Expand the directories and multi-page files in `inputs` to single images.

    With `include_videos`, the videos in a directory are listed too.
    """
    suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES if include_videos else IMAGE_SUFFIXES
    named_sources = []
    for image_input in normalize_image_list(inputs):
        source = create_image_input(image_input)
        if source.is_directory:
            for path in list_image_paths(source.path, progress, suffixes):
                named_sources.append((Input.from_source(path), path.relative_to(source.path).as_posix()))
        else:
            named_sources.append((source, source.path.name))

    named_images: list[NamedImage] = []
    for source, name in named_sources:
        safe_name = UNSAFE_CHARACTER_PATTERN.sub("_", unicodedata.normalize("NFC", name))
        named_images.extend(_iterate_pages(source, safe_name))
    return named_images


def _iterate_pages(source: Input, name: str) -> Iterator[NamedImage]:
    """Yield each page of `source`, named scan.tif, scan.page-2.tif, and so on."""
    first_page = NamedImage(source, name)
    yield first_page
    if first_page.is_video:
        return
    path = PurePosixPath(name)
    for page_number, page_index in enumerate(read_image_metadata(source).extra_page_indexes, 2):
        page_path = path.with_stem(f"{truncate_stem(path.stem)}.page-{page_number}")
        yield NamedImage(replace(source, page_index=page_index), str(page_path))


def truncate_stem(stem: str) -> str:
    """Truncate `stem` to `MAX_STEM_BYTES` of UTF-8, at a character boundary."""
    return stem.encode()[:MAX_STEM_BYTES].decode(errors="ignore")


def assign_output_names(names: list[str], reserved_names: Iterable[str] = ()) -> list[str]:
    """Return a PNG name for each of `names`, such as a.png, a.jpg.png or a-2.png.

    The results conflict neither with each other nor with `reserved_names`, even if case is ignored.
    """
    used_paths = PathSet()
    for name in reserved_names:
        used_paths.add(name)
    for name in names:
        used_paths.add(f"{PurePosixPath(name).parent}/")

    # Names that already end in .png are assigned first, so that they stay unchanged.
    assignment_order = sorted(range(len(names)), key=lambda index: not names[index].lower().endswith(".png"))
    output_names = [""] * len(names)
    for index in assignment_order:
        for candidate in _generate_candidate_names(PurePosixPath(names[index]), len(names)):
            if used_paths.add(candidate):
                output_names[index] = candidate
                break
    return output_names


def _generate_candidate_names(path: PurePosixPath, image_count: int) -> Iterator[str]:
    """Yield output names for `path` without end, in order of preference."""
    stem = truncate_stem(path.stem)
    yield str(path.with_name(f"{stem}.png"))
    if path.suffix.lower() != ".png":
        yield str(path.with_name(f"{stem}{path.suffix[:MAX_RETAINED_SUFFIX_LENGTH]}.png"))
    for number in range(2, image_count + 99):
        yield str(path.with_name(f"{stem}-{number}.png"))
    # If an attachment has the name of the image's directory, the image moves to the top level.
    for number in count(1):
        yield f"picture-{number}.png"


def validate_image_name(name: str) -> str:
    """Return `name`. Raise ValueError unless it is a relative path without unsafe characters."""
    if UNSAFE_CHARACTER_PATTERN.search(name) or not is_safe_relative_path(name):
        raise ValueError("name is not a safe relative path")
    return name
