"""Resolving the cover arguments, and choosing the output path and format of each stego image."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stegacli.errors import InputError
from stegacli.files.inputs import STDIO_PATH, Input, get_source_name
from stegacli.files.outputs import Output, OutputDestination, is_directory_destination
from stegacli.media.image.covers import has_high_bit_depth
from stegacli.media.image.directories import list_image_paths
from stegacli.media.image.image_io import read_image_metadata
from stegacli.media.image.in_memory import (
    DEFAULT_IMAGE_NAME,
    ImageLike,
    create_image_input,
    normalize_image_list,
)
from stegacli.media.image.tagged_image import (
    FORMATS_BY_SUFFIX,
    JPEG_FORMAT,
    ImageFormat,
    choose_suffix,
    get_source_format,
)
from stegacli.progress import Progress

STEGO_SUFFIX = ".stego"


@dataclass(frozen=True, eq=False)
class StegoTarget:
    """One cover, and the destination and format of its stego image."""

    cover: Input
    output: Output
    format: ImageFormat


@dataclass(frozen=True)
class _NamedCover:
    source: Input
    relative_path: Path  # Relative to the directory argument that contains it. Otherwise only a file name.


def plan_stego_targets(
    covers: ImageLike | Sequence[ImageLike],
    output: OutputDestination | None,
    format_name: str | None,
    level: str,
    force: bool,
    progress: Progress,
) -> list[StegoTarget]:
    """Return a target for each image in `covers`, which may include directories.

    `output` is a file or stream (for a single cover), a directory, or None to write beside each cover.
    `format_name` is the value of --format: a file extension without its dot.
    """
    named_covers = _collect_covers(covers, progress)
    if not named_covers:
        raise InputError("there is no cover to mark", "Name an image, or a directory with unmarked images.")
    requested_format = None if format_name is None else _get_format(f".{format_name}")
    output_name = "" if output is None else get_source_name(output)

    if output is not None and not is_directory_destination(output):
        if len(named_covers) > 1:
            raise InputError(
                f"{output_name}: -o names one file, but there are {len(named_covers)} covers",
                "Give -o a directory (end it in /).",
            )
        cover = named_covers[0].source
        if output_name == STDIO_PATH:
            image_format = requested_format or choose_output_format(cover, level)
        else:
            image_format = _get_format(Path(output_name).suffix)
        if requested_format and image_format != requested_format:
            raise InputError(
                f"{output_name}: its suffix does not match --format {format_name}", "Leave out --format."
            )
        return [StegoTarget(cover, Output.from_destination(output, force), image_format)]

    base_paths = [_get_base_path(named_cover, output_name) for named_cover in named_covers]
    stem_counts = Counter(map(_normalize_stem, base_paths))
    targets = []
    for named_cover, base_path in zip(named_covers, base_paths, strict=True):
        cover = named_cover.source
        image_format = requested_format or choose_output_format(cover, level)
        suffix = f".{format_name}".lower() if requested_format else choose_suffix(image_format, cover)
        # Covers that differ only in their extension, such as a.jpg and a.png, keep it in the output name.
        is_stem_unique = stem_counts[_normalize_stem(base_path)] == 1
        stem = base_path.stem if is_stem_unique else base_path.name
        output_path = base_path.with_name(f"{stem}{STEGO_SUFFIX}{suffix}")
        targets.append(StegoTarget(cover, Output.from_destination(output_path, force), image_format))
    return targets


def choose_output_format(cover: Input, level: str) -> ImageFormat:
    """Return the format of `cover` if it preserves the image and a payload at `level`, else a fallback."""
    png_format = FORMATS_BY_SUFFIX[".png"]
    # The mark of a learned model survives no lossy format.
    source_format = None if level == "model" else get_source_format(cover)
    has_alpha = read_image_metadata(cover).has_alpha
    if source_format is None:
        return png_format
    if level == "none" and source_format.lossless_options is None and source_format.name != JPEG_FORMAT.name:
        # Changes are less detectable in a JPEG than in a PNG of a lossily compressed image.
        return png_format if has_alpha else JPEG_FORMAT
    if has_alpha and not source_format.supports_alpha:
        return png_format
    if source_format.name == "TIFF" and has_high_bit_depth(cover):
        return png_format
    return source_format


def _collect_covers(covers: ImageLike | Sequence[ImageLike], progress: Progress) -> list[_NamedCover]:
    """Expand the directories in `covers`. If several images have no name, number them."""
    sources = [create_image_input(cover, is_secret=False) for cover in normalize_image_list(covers)]
    named_covers = []
    for source in sources:
        if source.is_directory:
            named_covers.extend(_list_directory_covers(source, progress))
        else:
            named_covers.append(_NamedCover(source, Path(source.path.name)))

    default_path = Path(DEFAULT_IMAGE_NAME)
    unnamed_indices = [
        index for index, named_cover in enumerate(named_covers) if named_cover.relative_path == default_path
    ]
    if len(unnamed_indices) > 1:
        for index in unnamed_indices:
            named_covers[index] = _NamedCover(named_covers[index].source, Path(f"{default_path}-{index + 1}"))
    return named_covers


def _list_directory_covers(directory: Input, progress: Progress) -> list[_NamedCover]:
    """Return the images in `directory`, except those that are named like stego images."""
    image_paths = list_image_paths(directory.path, progress)
    cover_paths = [path for path in image_paths if not path.stem.endswith(STEGO_SUFFIX)]
    skipped_count = len(image_paths) - len(cover_paths)
    if skipped_count:
        progress.note(f"Skipped, as named like marked copies: {skipped_count:,} in {directory}.")
    return [_NamedCover(Input.from_source(path), path.relative_to(directory.path)) for path in cover_paths]


def _get_base_path(named_cover: _NamedCover, output_directory: str) -> Path:
    """Return the output path before STEGO_SUFFIX is inserted. `output_directory` may be empty."""
    if output_directory:
        return Path(output_directory, named_cover.relative_path)
    if named_cover.source.spool is None:
        return named_cover.source.path
    return named_cover.relative_path


def _normalize_stem(path: Path) -> str:
    return str(path.with_suffix("")).casefold()


def _get_format(suffix: str) -> ImageFormat:
    if suffix.lower() not in FORMATS_BY_SUFFIX:
        raise InputError(f"cannot write {suffix} images", f"Use one of: {', '.join(FORMATS_BY_SUFFIX)}.")
    return FORMATS_BY_SUFFIX[suffix.lower()]
