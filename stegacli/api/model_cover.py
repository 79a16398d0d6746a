"""The cover of `embed`: a video or a fitted model, with the model's decoder and its source video."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch

from stegacli.crypto.keyring import Keyring
from stegacli.errors import InputError, NothingFoundError
from stegacli.files import container
from stegacli.files.inputs import Input, InputSource
from stegacli.files.outputs import OutputDestination
from stegacli.media.image.image_io import Pixels
from stegacli.media.video.frame_store import sample_frame_indexes
from stegacli.media.video.reader import open_video
from stegacli.media.video.video import Video, read_checked_frames
from stegacli.metrics import convert_mse_to_psnr, psnr
from stegacli.nerv.model import NervModel
from stegacli.nerv.model_video import ModelVideo
from stegacli.pipeline.detection import detect_marks
from stegacli.progress import Progress
from stegacli.schemes.carriers import Carrier, ModelCarrier, VideoCarrier
from stegacli.schemes.detections import Status
from stegacli.schemes.model.decoder import find_decoder_file
from stegacli.schemes.model.decoder_file import load_decoder
from stegacli.schemes.registry import get_schemes
from stegacli.schemes.requests import DecoderFile, DetectionContext

MAX_PSNR_SHORTFALL_DB = 3  # of a model against --source, from the PSNR that the model has on record


@dataclass(frozen=True)
class ModelCover:
    carrier: Carrier
    source_video: Video | None  # None for a fitted model without --source
    model_video: ModelVideo | None = None  # None for a video, which has yet to be fitted

    @property
    def fitted_model(self) -> NervModel | None:
        return self.model_video.model if self.model_video else None


def open_model_cover(
    cover: Input, source: InputSource | None, device: torch.device, discard: bool, progress: Progress
) -> ModelCover:
    if not container.is_safetensors(cover):
        video = open_video(cover, progress, discard)
        return ModelCover(VideoCarrier(video), video)
    model_video = ModelVideo(cover, device, None, progress, discard)
    source_video = None if source is None else open_video(Input.from_source(source), progress, discard)
    return ModelCover(ModelCarrier(model_video), source_video, model_video)


def open_cover_decoder(
    cover: Carrier, named: OutputDestination | None, passphrase: str | None
) -> DecoderFile | None:
    """Load the decoder of a fitted `cover`: the `named` file if that opens it, or else the one beside it."""
    if not isinstance(cover, ModelCarrier):
        return None
    if isinstance(named, str | os.PathLike) and _is_paired_decoder(Path(named), cover, passphrase):
        return _load_decoder(Input(Path(named)), cover, passphrase)
    source = find_decoder_file(cover.source)
    return _load_decoder(source, cover, passphrase) if source else None


def check_source_video(model: NervModel, video: Video, progress: Progress) -> None:
    """Raise InputError unless `video` is about as close to `model` as the model's recorded errors say."""
    cause = None
    if video.metadata.size != model.size:
        cause = "--source is {}×{}; expected {}×{}".format(*video.metadata.size, *model.size)
    else:
        frames = progress.track("Checking the video", read_checked_frames(video), len(model))
        if not all(_matches_segment(model, frame_range, frames) for frame_range in model.segment_ranges):
            cause = "the frames of --source differ from the model's"
        elif next(frames, None) is not None:
            cause = f"--source has more than the model's {len(model):,} frames"
    if cause:
        raise InputError(
            f"{video.source}: is not the video that the model was fitted to: {cause}", "Leave out --source."
        )


def _matches_segment(model: NervModel, frame_range: range, frames: Iterator[Pixels]) -> bool:
    """Take one segment's frames from `frames`, and compare a sample of them."""
    sampled_indexes = frame_range[:: sample_frame_indexes(len(frame_range)).step]
    shortfall_db = 0.0
    frame_count = 0
    for index, frame in enumerate(islice(frames, len(frame_range)), frame_range.start):
        frame_count += 1
        if index in sampled_indexes:
            shortfall_db += convert_mse_to_psnr(model.frame_errors[index]) - psnr(
                model.render_frame(index), frame
            )
    return frame_count == len(frame_range) and shortfall_db <= MAX_PSNR_SHORTFALL_DB * len(sampled_indexes)


def _is_paired_decoder(path: Path, cover: ModelCarrier, passphrase: str | None) -> bool:
    if not path.is_file():
        return False
    # It is read through memory, because a file that does not open the model is no input: --force may replace
    # it.
    with path.open("rb") as file:
        in_memory = Input(path, file.read(container.MAX_READ_BYTES))
    kind = ""
    with suppress(InputError):
        kind = container.read_base_header(in_memory).kind
    if not kind.endswith("decoder"):
        return False
    context = DetectionContext(
        Keyring.from_keys([]), _load_decoder(in_memory, cover, passphrase), extract_payload=False
    )
    detections = detect_marks(cover, get_schemes(cover.type), context)
    return any(detection.status is not Status.ABSENT for detection in detections)


def _load_decoder(source: Input, cover: ModelCarrier, passphrase: str | None) -> DecoderFile:
    try:
        return DecoderFile(source, load_decoder(source, cover.model.device, passphrase))
    except NothingFoundError as error:
        raise InputError(f"{source}: the passphrase does not decrypt it", "Try again.") from error
