"""The `render` command: writing a model's frames to a video file or a directory."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stegacli.calls import wrap_api_call
from stegacli.errors import InputError
from stegacli.files.inputs import Input, InputSource, get_source_name
from stegacli.files.outputs import Output, OutputDestination, is_directory_destination
from stegacli.files.transaction import OutputTransaction, stage_output
from stegacli.media.image.image_io import Pixels, encode_png, read_srgb_pixels
from stegacli.media.video.video import resolve_frame_range
from stegacli.media.video.writer import choose_encoding, write_video
from stegacli.metrics import compute_mse
from stegacli.nerv.model import NervModel
from stegacli.nerv.model_video import ModelVideo
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.training.devices import select_device

FRAME_NAME_FORMAT = "frame-{:06}.png"
FRAME_NAME_PATTERN = re.compile(r"frame-([0-9]{6})\.png")
# The largest mean squared error between two devices' renderings of one frame.
MAX_CROSS_DEVICE_MSE = 0.01


@dataclass(frozen=True)
class RenderResult:
    output: Path | None  # None for stdout.
    frames: int
    lossless: bool
    audio: bool


@wrap_api_call
def render(
    model: InputSource,
    output: OutputDestination | None = None,
    *,
    frames: slice | None = None,
    device: str | None = None,
    force: bool = False,
    progress: Progress = NO_PROGRESS,
) -> RenderResult:
    """Render `model` to a lossy .mp4, a lossless .mkv (also on stdout) or a directory of PNG files.

    The default `output` is the model's name with the suffix .mkv.
    """
    source = Input.from_source(model)
    video = ModelVideo(source, select_device(device))
    frame_range = resolve_frame_range(video, frames or slice(None))
    if output is None:
        output = f"{source.path.stem}.mkv"
    output_name = get_source_name(output)
    if is_directory_destination(output_name):
        return _render_to_directory(video.model, frame_range, Path(output_name), force, progress)
    return _render_to_video(video.model, frame_range, output, force, progress)


def _render_to_directory(
    model: NervModel, frame_range: range, directory: Path, force: bool, progress: Progress
) -> RenderResult:
    targets = [Output.from_relative_path(directory, _get_frame_name(index), force) for index in frame_range]
    _check_existing_frames(directory, model, frame_range)
    playback = model.playback
    if playback.audio or playback.subtitles or playback.chapters or playback.credits:
        progress.note("A directory holds only the frames: no audio, subtitles, chapters or credits.")
    with OutputTransaction() as transaction:
        for frame, target in zip(_render_frames(model, frame_range, progress), targets, strict=True):
            transaction.add_bytes(target, encode_png(frame))
    return RenderResult(directory, len(frame_range), lossless=True, audio=False)


def _render_to_video(
    model: NervModel, frame_range: range, output: OutputDestination, force: bool, progress: Progress
) -> RenderResult:
    encoding = choose_encoding(get_source_name(output), ", or a directory (end it in /)")
    target = Output.from_destination(output, force)
    excerpt = frame_range if len(frame_range) < len(model) else None
    with stage_output(target) as temporary_path:
        frames = _render_frames(model, frame_range, progress)
        write_video(temporary_path, encoding, frames, model.size, model.playback, excerpt, progress)
    return RenderResult(target.path, len(frame_range), encoding.is_lossless, bool(model.playback.audio))


def _render_frames(model: NervModel, frame_range: range, progress: Progress) -> Iterator[Pixels]:
    return progress.track("Rendering", map(model.render_frame, frame_range), len(frame_range))


def _get_frame_name(frame_index: int) -> str:
    return FRAME_NAME_FORMAT.format(frame_index + 1)


def _check_existing_frames(directory: Path, model: NervModel, frame_range: range) -> None:
    """Raise InputError unless the frames in `directory` outside `frame_range` were rendered from `model`.

    Those frames would remain among the new ones. One frame of each segment is compared.
    """
    matches = (FRAME_NAME_PATTERN.fullmatch(path.name) for path in directory.glob("frame-*.png"))
    remaining_indices = {int(match[1]) - 1 for match in matches if match}.difference(frame_range)
    hint = "Render to an empty directory."
    if extra_indices := remaining_indices.difference(range(len(model))):
        path = directory / _get_frame_name(min(extra_indices))
        raise InputError(f"{path}: is left from a longer video; the model has {len(model):,} frames", hint)
    for segment_range in model.segment_ranges:
        segment_indices = remaining_indices.intersection(segment_range)
        if not segment_indices:
            continue
        frame_index = min(segment_indices)
        path = directory / _get_frame_name(frame_index)
        actual = read_srgb_pixels(Input(path))
        expected = model.render_frame(frame_index)
        if actual.shape != expected.shape or compute_mse(actual, expected) > MAX_CROSS_DEVICE_MSE:
            raise InputError(f"{path}: is left from another model, and would stay among the new frames", hint)
