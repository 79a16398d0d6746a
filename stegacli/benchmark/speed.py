"""The speed suite: the default network against the original NeRV, and every command as a subprocess."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from stegacli.benchmark.context import BenchmarkClip, BenchmarkContext, read_center_square
from stegacli.benchmark.tables import Chart, Row, Table
from stegacli.benchmark.video import prepare_main_clip
from stegacli.media.image.tagged_image import JPEG_FORMAT, TaggedImage
from stegacli.media.video.segmentation import SegmentStatistics
from stegacli.nerv.fitting.time_budget import ThroughputEstimate
from stegacli.schemes.model.presets import PRESETS
from stegacli.settings import Settings

SMALL_CLIP_FRAME_COUNT = 8
SMALL_CLIP_SIDE = 176
SMALL_COVER_SIZE = (256, 256)
LARGE_COVER_SIZE = (4000, 3000)
HIDDEN_IMAGE_SIDE = 128

# Commands run in this order, in a directory that contains video.mkv, images/ and photo.jpg.
SIZE_INDEPENDENT_COMMANDS = ("--help", "key new -o new.key")
MEDIA_COMMANDS = (
    "info video.mkv",
    "fit video.mkv --epochs 1 -o clean.safetensors",
    "embed video.mkv --hide images --epochs 1",
    "reveal model.safetensors",
    "verify model.safetensors",
    "render model.safetensors",
    "sign video.mkv --text test",
    "image-embed photo.jpg --text test",
    "image-reveal photo.stego.png",
)
TRAINING_COMMANDS = ("train attention video.mkv --epochs 1", "train autoencoder images --epochs 1")
IMAGE_MODEL_TRAINING_COMMAND = "train image-model images --epochs 1"
RIVAGAN_COMMANDS = {
    "RivaGAN encode": "-a encode -t bytes -m rivaGan -w test -o riva.png photo.jpg",
    "RivaGAN decode": "-a decode -t bytes -m rivaGan -l 32 riva.png",
}
COMMANDS_WITHOUT_DEVICE = ("info", "image-reveal", "sign")
# With less time, as when the default suites share five minutes, the training commands are skipped.
MIN_SECONDS_FOR_TRAINING = 150


@dataclass(frozen=True)
class TimedCommand:
    name: str
    arguments: list[str]
    runs_on_large_inputs: bool = True


def run_suite(context: BenchmarkContext) -> Iterator[Table]:
    small_clip = context.prepare_clip(SMALL_CLIP_FRAME_COUNT, SMALL_CLIP_SIDE)
    large_clip = prepare_main_clip(context)
    yield Table(
        "speed-networks",
        "The default network against the original NeRV-S",
        f"Median times for one frame of {large_clip.description}.",
        _measure_networks(context, large_clip),
        Chart(series=("preset",), values=("step_seconds", "render_seconds")),
    )

    small_directory = _write_command_inputs(context, small_clip, SMALL_COVER_SIZE)
    large_directory = _write_command_inputs(context, large_clip, LARGE_COVER_SIZE)
    commands = _list_commands(context)
    rows = []
    for command in context.progress.track("Running commands", commands, len(commands)):
        row: Row = {"command": command.name, "small_seconds": _time_command(command, small_directory)}
        if command.runs_on_large_inputs:
            row["large_seconds"] = _time_command(command, large_directory)
        rows.append(row)
    yield Table(
        "speed-commands",
        "Whole commands",
        f"One run each. Small: {small_clip.description}, and a photo of 256×256. "
        f"Large: {large_clip.description}, and a photo enlarged to 12 MP. "
        "A cell is empty if the command failed or was not run.",
        rows,
        Chart(series=("command",), values=("small_seconds", "large_seconds")),
    )


def _measure_networks(context: BenchmarkContext, clip: BenchmarkClip) -> list[Row]:
    # The parameter count, and the seconds for a training step and for a rendered frame, by preset.
    measurements = {}
    for preset in context.progress.track("Timing networks", PRESETS.values(), len(PRESETS)):
        segment_length = min(clip.frame_count, preset.get_max_segment_length(clip.size, Settings()))
        (shape,) = preset.plan_shapes(clip.size, [SegmentStatistics(segment_length)], None, "float16")
        estimate = ThroughputEstimate(preset, shape, context.device)
        measurements[preset.name] = (
            shape.parameter_count,
            estimate.seconds_per_step,
            estimate.seconds_per_frame,
        )
    _, baseline_step_seconds, baseline_render_seconds = measurements["paper"]
    return [
        {
            "preset": preset_name,
            "parameters": parameter_count,
            "step_seconds": step_seconds,
            "render_seconds": render_seconds,
            "step_speed-up": baseline_step_seconds / step_seconds,
            "render_speed-up": baseline_render_seconds / render_seconds,
        }
        for preset_name, (parameter_count, step_seconds, render_seconds) in measurements.items()
    ]


def _write_command_inputs(
    context: BenchmarkContext, clip: BenchmarkClip, cover_size: tuple[int, int]
) -> Path:
    """Write video.mkv, images/ and photo.jpg to a new directory, and return its path."""
    directory = context.allocate_path()
    directory.mkdir()
    shutil.copy(clip.path, directory / "video.mkv")
    context.write_random_crops(clip.frame_count, HIDDEN_IMAGE_SIDE).rename(directory / "images")
    cover = TaggedImage(read_center_square(context.images[0], min(cover_size))).resize(cover_size)
    (directory / "photo.jpg").write_bytes(cover.encode(JPEG_FORMAT, lossless=False))
    return directory


def _list_commands(context: BenchmarkContext) -> list[TimedCommand]:
    stegacli_program = [sys.executable, "-m", "stegacli"]
    commands = [
        TimedCommand(command_line, stegacli_program + command_line.split(), runs_on_large_inputs=False)
        for command_line in SIZE_INDEPENDENT_COMMANDS
    ]

    command_lines = list(MEDIA_COMMANDS)
    if context.remaining_seconds > MIN_SECONDS_FOR_TRAINING:
        command_lines += TRAINING_COMMANDS
        if find_spec("transformers"):
            command_lines.append(IMAGE_MODEL_TRAINING_COMMAND)
    for command_line in command_lines:
        arguments = stegacli_program + command_line.split()
        if not command_line.startswith(COMMANDS_WITHOUT_DEVICE):
            arguments += ["--device", str(context.device)]
        commands.append(TimedCommand(command_line, arguments))

    rivagan_program = shutil.which("invisible-watermark")
    if rivagan_program and find_spec("onnxruntime"):
        for name, command_line in RIVAGAN_COMMANDS.items():
            arguments = [rivagan_program, *command_line.split()]
            commands.append(TimedCommand(name, arguments, runs_on_large_inputs=context.is_full))
    return commands


def _time_command(command: TimedCommand, directory: Path) -> float | None:
    """Run `command` in `directory`, and return its wall time in seconds, or None if it fails."""
    # The subprocess must not use the user's key or passphrase.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("STEGACLI_")}
    environment["STEGACLI_HOME"] = str(directory)
    start_time = time.monotonic()
    process = subprocess.run(
        command.arguments, cwd=directory, env=environment, stdin=subprocess.DEVNULL, capture_output=True
    )
    return None if process.returncode else time.monotonic() - start_time
