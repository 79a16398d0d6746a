"""`reveal`: writing the hidden images, the attachments or the payload of any carrier."""

import io
import os
import tarfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from stegacli.api.image_reveal import describe_untrusted_payload, join_payload
from stegacli.calls import wrap_api_call
from stegacli.coding.payload_format import format_payload_as_file
from stegacli.crypto.keyring import Keyring
from stegacli.crypto.keys import Key
from stegacli.errors import NothingFoundError, StegaError, format_name_list
from stegacli.files.inputs import STDIO_PATH, InputSource, get_source_name
from stegacli.files.outputs import Output, OutputDestination
from stegacli.files.paths import make_portable_name, make_portable_paths
from stegacli.files.suffixes import check_directory_name
from stegacli.files.transaction import OutputTransaction, write_outputs
from stegacli.media.image.image_io import encode_png
from stegacli.media.image.in_memory import ImageLike, create_image_input
from stegacli.media.video.video import resolve_frame_range
from stegacli.pipeline.extraction import extract_content, has_signature
from stegacli.pipeline.inputs import open_carrier, open_decoder
from stegacli.pipeline.search_summary import explain_absence, find_files_failure, summarize_search
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.attachments.bundle import AttachmentFiles
from stegacli.schemes.carriers import Carrier
from stegacli.schemes.detections import (
    Detection,
    PayloadDetection,
    get_files,
    select_detections,
)
from stegacli.schemes.model.extracted_images import merge_extracted_images
from stegacli.schemes.requests import DetectionContext


@dataclass(frozen=True)
class RevealResult:
    folder: Path | None  # None for stdout
    pictures: list[str]
    missing: list[str]
    attachments: list[str]
    fault: str = ""  # why there are attachments that were not written
    payload: str | None = None  # the name under which an image's payload was written


@dataclass(frozen=True)
class _RevealedFiles:
    """Each dictionary maps a portable path to its content."""

    images: AttachmentFiles
    attachments: AttachmentFiles
    payload: AttachmentFiles
    missing_names: list[str]

    @property
    def all_files(self) -> AttachmentFiles:
        return self.images | self.attachments | self.payload


@wrap_api_call
def reveal(
    carrier: ImageLike,
    output: OutputDestination = "revealed",
    *,
    decoder: InputSource | None = None,
    key: Key | None = None,
    passphrase: str | None = None,
    frames: slice | None = None,
    device: str | None = None,
    force: bool = False,
    progress: Progress = NO_PROGRESS,
) -> RevealResult:
    """Write what is hidden to a directory, images as PNG. A stream gets the one file, or a tar of several."""
    target = _resolve_target(output, force)
    opened = open_carrier(create_image_input(carrier, is_secret=False), device, progress)
    context = DetectionContext(
        Keyring(key, passphrase),
        open_decoder(opened, decoder, passphrase, device, progress),
        progress=progress,
        frame_range=None if frames is None else resolve_frame_range(opened.video, frames),
    )
    if isinstance(target, Path) and context.decoder:
        # Reading the frames takes long, so the outputs that are known already are checked first.
        _check_outputs(target, make_portable_paths(context.decoder.get_output_names()).values(), force)
    detections = extract_content(opened, context)
    revealed = _collect_files(opened, context, detections)
    if not revealed.all_files:
        raise _explain_failure(opened, context, detections)
    if isinstance(target, Path):
        _write_directory(target, revealed.all_files, force)
    else:
        _write_stream(target, revealed)
    failure = find_files_failure(detections)
    return RevealResult(
        folder=target if isinstance(target, Path) else None,
        pictures=list(revealed.images),
        missing=revealed.missing_names,
        attachments=list(revealed.attachments),
        fault=str(failure.error) if failure else "",
        payload=next(iter(revealed.payload), None),
    )


def _resolve_target(output: OutputDestination, force: bool) -> Path | Output:
    """Return the output directory, or the stream."""
    if isinstance(output, str | os.PathLike) and output != STDIO_PATH:
        check_directory_name(get_source_name(output))
        return Path(output)
    return Output.from_destination(output, force)


def _collect_files(
    carrier: Carrier, context: DetectionContext, detections: Sequence[Detection]
) -> _RevealedFiles:
    attachments = get_files(detections)
    stored_names = context.decoder.get_output_names(attachments) if context.decoder else []
    portable_paths = make_portable_paths([*attachments, *stored_names])
    if renamed := [f"{name} as {path}" for name, path in portable_paths.items() if name != path]:
        context.progress.note(
            f"Renamed, so that the names are safe on Windows too: {format_name_list(renamed)}."
        )
    image_paths = [portable_paths[name] for name in stored_names]
    extracted = merge_extracted_images(detections)
    images = {image_paths[index]: encode_png(extracted.images[index]) for index in sorted(extracted.images)}
    payload = _collect_payload(carrier, detections, context.progress)
    # A decoder beside an image with a payload is another file's, unless the image is one of its frames.
    expects_images = bool(extracted.frame_positions) or not payload
    return _RevealedFiles(
        images=images,
        attachments={portable_paths[name]: data for name, data in attachments.items()},
        payload=payload,
        missing_names=[path for path in image_paths if path not in images] if expects_images else [],
    )


def _collect_payload(
    carrier: Carrier, detections: Sequence[Detection], progress: Progress
) -> AttachmentFiles:
    payloads = select_detections(detections, PayloadDetection)
    if not payloads:
        return {}
    revealed = join_payload(payloads[:1], str(carrier.source))
    if revealed.public:
        progress.note(describe_untrusted_payload(revealed))
    suffix = "bin" if isinstance(revealed.payload, bytes) else "txt"
    return {
        make_portable_name(f"{carrier.source.path.stem}.{suffix}"): format_payload_as_file(revealed.payload)
    }


def _explain_failure(
    carrier: Carrier, context: DetectionContext, detections: Sequence[Detection]
) -> StegaError:
    if context.decoder is None and has_signature(carrier, context):
        return NothingFoundError(
            f"{carrier.source}: hides no file, but is signed", "stegacli verify reads the signature."
        )
    return explain_absence(detections, summarize_search(carrier, context, detections))


def _check_outputs(directory: Path, paths: Iterable[str], force: bool) -> None:
    for path in paths:
        # An empty directory's location is checked through a file in it, which is never written.
        Output.from_relative_path(directory, f"{path}.stegacli" if path.endswith("/") else path, force)


def _write_directory(directory: Path, files: AttachmentFiles, force: bool) -> None:
    _check_outputs(directory, (path for path in files if path.endswith("/")), force)
    with OutputTransaction() as transaction:
        for path, data in files.items():
            if path.endswith("/"):
                transaction.add_empty_directory(directory / path)
            else:
                transaction.add_bytes(Output.from_relative_path(directory, path, force), data)


def _write_stream(output: Output, revealed: _RevealedFiles) -> None:
    files = revealed.all_files
    has_directories = any("/" in path for path in revealed.attachments)
    is_single_file = len(files) == 1 and not revealed.missing_names and not has_directories
    write_outputs({output: next(iter(files.values())) if is_single_file else _create_tar(files)})


def _create_tar(files: AttachmentFiles) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, data in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(data)
            if path.endswith("/"):
                member.type = tarfile.DIRTYPE
                member.mode = 0o755
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
