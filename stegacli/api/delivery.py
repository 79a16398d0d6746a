"""Output planning for `sign`: chooses the path and the format of every copy of every source."""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stegacli.api.sources import SourceFile, SourceType, classify_sources, find_image_limitation
from stegacli.errors import InputError, format_name_list
from stegacli.files.inputs import STDIO_PATH, Input, get_source_name
from stegacli.files.outputs import Output, OutputDestination, is_directory_destination, resolve_parent
from stegacli.files.paths import find_path_conflict, fold_name, make_portable_name
from stegacli.files.suffixes import VIDEO_SUFFIXES
from stegacli.media.image.directories import is_user_content
from stegacli.media.image.image_io import IMAGE_SUFFIXES, is_still_image, read_image_metadata
from stegacli.media.image.tagged_image import FORMATS_BY_SUFFIX, choose_suffix, get_source_format
from stegacli.media.video.writer import ENCODINGS_BY_NAME, LOSSY_ENCODINGS_BY_SUFFIX
from stegacli.progress import Progress
from stegacli.schemes.fingerprint.reference import MIN_SOURCE_SIDE

# The default output directory, and the infix of default file names.
SIGNED_NAME = "signed"


@dataclass(frozen=True)
class SkippedFile:
    """A source that is not delivered."""

    source: Path
    reason: str
    includable: bool  # `include_unmarked` would deliver it


@dataclass(frozen=True, eq=False)
class DeliveryItem:
    """One source file and the outputs for its copies."""

    source: Input
    relative_path: Path  # within a recipient's directory
    source_type: SourceType
    outputs: tuple[Output, ...]  # one for each recipient
    keeps_source_format: bool = True  # covers format and size; if False, the output's suffix decides
    unmarked_reason: str = ""


@dataclass(frozen=True)
class DeliveryPlan:
    output: Path | None  # None for a stream, or for several outputs beside their sources
    items: list[DeliveryItem]
    skipped: list[SkippedFile] = field(default_factory=list)


@dataclass(frozen=True)
class DeliveryPlanner:
    recipients: list[str]
    include_unmarked: bool
    force: bool
    progress: Progress

    def plan_delivery(self, sources: list[Input], output: OutputDestination | None) -> DeliveryPlan:
        """Plan the copies of `sources`. Without `output` or recipients, each goes beside its source."""
        if output is not None or self.recipients:
            return self._plan_output(sources, SIGNED_NAME if output is None else output)
        default_outputs = _choose_default_outputs(sources, self.progress)
        plans = [
            self._plan_output([source], default_output)
            for source, default_output in zip(sources, default_outputs, strict=True)
        ]
        return DeliveryPlan(
            output=plans[0].output if len(plans) == 1 else None,
            items=[item for plan in plans for item in plan.items],
            skipped=[skipped_file for plan in plans for skipped_file in plan.skipped],
        )

    def _plan_output(self, sources: list[Input], output: OutputDestination) -> DeliveryPlan:
        if is_directory_destination(output):
            return self._plan_directory(sources, Path(get_source_name(output)))
        if len(sources) > 1 or len(self.recipients) > 1:
            raise InputError(
                f"{get_source_name(output)}: -o names one file, but there are several copies",
                "Give -o a directory (end it in /).",
            )
        item = _plan_single_file(sources[0], output, self.force)
        return DeliveryPlan(item.outputs[0].path, [item])

    def _plan_directory(self, sources: list[Input], output_directory: Path) -> DeliveryPlan:
        items = []
        skipped_files = []
        for file in _collect_source_files(sources, output_directory):
            is_unmarkable = file.source_type == "unmarkable"
            if file.source_type == "excluded" or (is_unmarkable and not self.include_unmarked):
                skipped_files.append(SkippedFile(file.source.path, file.unmarked_reason, is_unmarkable))
            else:
                items.append(self._plan_item(file, output_directory))
        if conflicting_path := find_path_conflict(item.relative_path.as_posix() for item in items):
            raise InputError(
                f"{conflicting_path}: two copies conflict at this output path",
                "Rename one source, or sign them into separate directories.",
            )
        self._report_converted_items(items)
        return DeliveryPlan(output_directory, items, skipped_files)

    def _plan_item(self, file: SourceFile, output_directory: Path) -> DeliveryItem:
        """Plan the copies of `file`. If its format cannot be written, append the suffix of one that can."""
        relative_path = file.relative_path
        keeps_source_format = file.source_type != "photo" or get_source_format(file.source) is not None
        if not keeps_source_format:
            relative_path = Path(f"{relative_path}.png")
        elif file.source_type == "video" and relative_path.suffix.lower() not in LOSSY_ENCODINGS_BY_SUFFIX:
            relative_path = Path(f"{relative_path}.mp4")
        subdirectory_names = self.recipients or [""]
        outputs = tuple(
            Output.from_relative_path(output_directory, str(Path(name, relative_path)), self.force)
            for name in subdirectory_names
        )
        return DeliveryItem(
            file.source, relative_path, file.source_type, outputs, keeps_source_format, file.unmarked_reason
        )

    def _report_converted_items(self, items: list[DeliveryItem]) -> None:
        converted_paths = [
            item.relative_path.as_posix()
            for item in items
            if item.relative_path.name != item.source.path.name
        ]
        if converted_paths:
            self.progress.note(
                "Converted to another format, as the source format cannot be written: "
                f"{format_name_list(converted_paths)}."
            )


def normalize_recipients(names: str | Sequence[str]) -> list[str]:
    """Return `names` stripped and in NFC. Each must be a unique directory name that is valid everywhere."""
    if isinstance(names, str):
        names = [names]
    recipients = [unicodedata.normalize("NFC", name.strip()) for name in names]
    for recipient in recipients:
        portable_name = make_portable_name(recipient.replace("/", "_"))
        if recipient != portable_name or not recipient.isprintable():
            raise InputError(
                f'the recipient "{recipient}" is not a valid directory name on every system',
                'Leave out \\ / : * ? " < > | and a final dot, and avoid device names such as CON.',
            )
    if duplicate := find_path_conflict(recipients):
        raise InputError(f"the recipient {duplicate} is named twice", "Give each recipient once.")
    return recipients


def _collect_source_files(sources: list[Input], output_directory: Path) -> list[SourceFile]:
    """Classify every file in `sources`. Raise InputError if none can be marked."""
    files: list[SourceFile] = []
    for source in sources:
        files.extend(classify_sources(source, output_directory))
    if not any(file.source_type in ("photo", "video") for file in files):
        cause = f"{files[0].source}: {files[0].unmarked_reason}" if files else f"{sources[0]}: is empty"
        raise InputError(
            f"there is no image or video to sign: {cause}", "Name images, videos or directories of them."
        )
    return files


def _choose_default_outputs(sources: list[Input], progress: Progress) -> list[str]:
    """Return NAME.signed.* beside each source. Where two would collide, NAME keeps the source's suffix."""
    short_outputs = []
    full_outputs = []
    for source in sources:
        path = source.path.resolve() if source.is_directory else source.path
        suffix = _choose_default_suffix(source, progress)
        stem_path = path if suffix.endswith(os.sep) else path.with_name(path.stem)
        short_outputs.append(f"{stem_path}{suffix}")
        full_outputs.append(f"{path}{suffix}")
    use_counts = Counter(map(_normalize_path, short_outputs))
    return [
        short_output if use_counts[_normalize_path(short_output)] == 1 else full_output
        for short_output, full_output in zip(short_outputs, full_outputs, strict=True)
    ]


def _normalize_path(path: str) -> str:
    return fold_name(str(resolve_parent(Path(path))))


def _choose_default_suffix(source: Input, progress: Progress) -> str:
    if source.is_directory:
        if not _is_image_sequence(source.path):
            return f".{SIGNED_NAME}{os.sep}"
        name = source.path.resolve().name
        progress.note(f"Taking {source} as the frames of a video. For images, add -o {name}.{SIGNED_NAME}/")
    if not is_still_image(source):
        return f".{SIGNED_NAME}.mp4"
    image_format = get_source_format(source) or FORMATS_BY_SUFFIX[".png"]
    return f".{SIGNED_NAME}{choose_suffix(image_format, source)}"


def _is_image_sequence(directory: Path) -> bool:
    """Return whether `directory` holds images that all have one size, and no videos."""
    paths = [
        path for path in directory.rglob("*") if all(map(is_user_content, path.relative_to(directory).parts))
    ]
    image_paths = [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]
    try:
        image_sizes = {read_image_metadata(Input(path)).size for path in image_paths}
    except InputError:
        return False
    has_videos = any(path.suffix.lower() in VIDEO_SUFFIXES for path in paths)
    return len(image_sizes) == 1 and not has_videos


def _plan_single_file(source: Input, destination: OutputDestination, force: bool) -> DeliveryItem:
    relative_path = Path(source.path.name)
    output = Output.from_destination(destination, force)
    destination_name = get_source_name(destination)
    suffix = Path(destination_name).suffix.lower()
    is_encoding_suffix = suffix[1:] in ENCODINGS_BY_NAME
    if not is_still_image(source) or is_encoding_suffix:
        keeps_source_format = not is_encoding_suffix and suffix in LOSSY_ENCODINGS_BY_SUFFIX
        return DeliveryItem(source, relative_path, "video", (output,), keeps_source_format)

    if limitation := find_image_limitation(source):
        raise InputError(
            f"{source}: cannot be signed, as {limitation}",
            f"Give a single still image of at least {MIN_SOURCE_SIDE} pixels a side.",
        )
    is_stream = destination_name == STDIO_PATH
    if not is_stream and suffix not in FORMATS_BY_SUFFIX:
        raise InputError(
            f"{output}: cannot write {suffix} images", f"Use one of: {', '.join(FORMATS_BY_SUFFIX)}."
        )
    source_format = get_source_format(source)
    keeps_source_format = source_format is not None and (
        is_stream or FORMATS_BY_SUFFIX[suffix].name == source_format.name
    )
    return DeliveryItem(source, relative_path, "photo", (output,), keeps_source_format)
