"""`video_embed`: files and a signature in an ordinary video."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stegacli.api.embed_inputs import read_attachments, report_receipt, request_signature
from stegacli.calls import wrap_api_call
from stegacli.crypto.envelopes import RecipientKeys
from stegacli.crypto.keyring import Keyring
from stegacli.crypto.keys import ATTACHMENTS_KEY_PURPOSE, Key
from stegacli.errors import InputError
from stegacli.files.container import is_safetensors
from stegacli.files.inputs import STDIO_PATH, Input, InputSource, PathLike, get_source_name, to_path_list
from stegacli.files.outputs import Output, OutputDestination
from stegacli.media.image.in_memory import ImageLike, normalize_image_list
from stegacli.media.video.reader import open_video
from stegacli.media.video.writer import LOSSY_MKV, MP4, VideoEncoding, choose_encoding
from stegacli.pipeline.drivers.video import VideoDriver
from stegacli.pipeline.embedding import EmbedTask, open_transaction, plan_task, run_task
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.attachments.image_names import find_named_images
from stegacli.schemes.attachments.media_compression import HiddenFile, MediaCompressor
from stegacli.schemes.carriers import CarrierType, VideoCarrier
from stegacli.schemes.registry import get_level_scheme
from stegacli.schemes.reports import FilesReport
from stegacli.schemes.requests import EmbedRequest


@dataclass(frozen=True)
class VideoEmbedResult:
    output: Path | None  # None for a stream
    survive: str
    attachments: list[str]  # all that reveal writes
    hidden: list[HiddenFile]  # those among them that were given as images or videos
    payload_bytes: int  # with their names, after compression
    mark_psnr: float | None  # of the files' mark and any erasure, in luma, before encoding
    signature: str | None
    seconds: float


@wrap_api_call
def video_embed(
    video: InputSource,
    output: OutputDestination,
    *,
    attach: PathLike | Sequence[PathLike] = (),
    hide: ImageLike | Sequence[ImageLike] = (),
    sign: str | None = None,
    receipts: PathLike | None = None,
    to: str | Sequence[str] = (),
    survive: str = "upload",
    key: Key | None = None,
    discard: bool = False,
    force: bool = False,
    progress: Progress = NO_PROGRESS,
) -> VideoEmbedResult:
    """Write H.264 in an .mp4 (also to a stream) or an .mkv. `reveal` needs only the key.

    Attachments come back exact. What is given to `hide` is compressed where it must be, down to 30 dB.
    """
    start_time = time.monotonic()
    source = Input.from_source(video)
    hidden_media = normalize_image_list(hide)
    attachment_paths = to_path_list(attach)
    has_files = bool(hidden_media or attachment_paths)
    keyring = Keyring(key, recipients=RecipientKeys.parse(to))
    _check_arguments(source, survive, keyring, has_files, has_signature=sign is not None)
    encoding = _choose_encoding(output)
    target = Output.from_destination(output, force)
    cover = VideoCarrier(open_video(source, progress, discard_corrupt=discard))
    signature = request_signature(cover, sign, keyring, receipts, progress)
    files = None
    if has_files:
        attachments = read_attachments(attachment_paths, keyring)
        files = MediaCompressor(
            find_named_images(hidden_media, progress, include_videos=True), attachments, discard, progress
        )
    request = EmbedRequest(
        CarrierType.VIDEO, keyring, progress, discard, survive, files=files, signature=signature
    )

    planned = plan_task(EmbedTask(cover, request, VideoDriver(lambda: [encoding], progress), [target]))
    with open_transaction() as transaction:
        (copy,) = run_task(planned, transaction)

    report_receipt(signature, copy, progress)
    report = copy.find_report(FilesReport) or FilesReport(names=[], hidden_files=[], payload_bytes=0)
    return VideoEmbedResult(
        output=target.path,
        survive=survive,
        attachments=report.names,
        hidden=report.hidden_files,
        payload_bytes=report.payload_bytes,
        mark_psnr=copy.include_erasure(report.psnr_db),
        signature=signature.text if signature else None,
        seconds=time.monotonic() - start_time,
    )


def _check_arguments(
    source: Input, level: str, keyring: Keyring, has_files: bool, has_signature: bool
) -> None:
    if not has_files and not has_signature:
        raise InputError("there is nothing to embed", "Give --hide, --sign or --attach.")
    if is_safetensors(source):
        raise InputError(
            f"{source}: is not an ordinary video, which a video output requires",
            "Make a video of a model with stegacli render, or give the output the suffix .safetensors.",
        )
    get_level_scheme(CarrierType.VIDEO, level)
    if keyring.recipients and not has_files:
        raise InputError("there are no files to send to an address", "Give --attach or --hide.")
    if has_files and keyring.named_key and not keyring.recipients:
        keyring.named_key.only_for(ATTACHMENTS_KEY_PURPOSE)  # raises InputError for a key of another purpose


def _choose_encoding(output: OutputDestination) -> VideoEncoding:
    name = get_source_name(output)
    return MP4 if name == STDIO_PATH or choose_encoding(name, " with -o") is MP4 else LOSSY_MKV
