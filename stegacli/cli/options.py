"""Options and option groups that several commands share."""

import re
from contextlib import closing
from dataclasses import replace
from typing import Annotated

import typer

from stegacli.cli.parsing import OptionGroup, make_flag, make_option
from stegacli.cli.terminal import TerminalReporter
from stegacli.errors import InputError
from stegacli.files.inputs import STDIO_PATH
from stegacli.settings import NERV_SIZES, Settings

SIZE_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6}
SECONDS_PER_UNIT = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
QUANTITY_PATTERN = r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*([a-z]*)\s*"  # A number and an optional unit.
FRAME_RANGE_PATTERN = r"\s*([0-9]{0,9})\s*:\s*([0-9]{0,9})\s*"
MAX_SIZE_TEXT_LENGTH = 30

TRAINING_PANEL = "Training"
SECRET_PANEL = "Secret"

# These are names of command parameters. In any other parameter, "-" means stdin.
STDOUT_PARAMETERS = ("output", "sheet_path", "export_path")
# image-reveal checks `payload_output` itself, because with --json the payload is part of the result.
NON_STDIN_PARAMETERS = ("signature_text", "addresses", "decoder_path", "payload_output")


def parse_size(text: str) -> int | str:
    """Return a parameter count from text such as "3M", or the name of a NeRV size."""
    if text.upper() in NERV_SIZES:
        return text.upper()
    match = re.fullmatch(QUANTITY_PATTERN, text.lower())
    if not match or match[2] not in SIZE_MULTIPLIERS or len(text) > MAX_SIZE_TEXT_LENGTH:
        raise typer.BadParameter(f"{text} is not a size such as 3M or 500k")
    number, unit = match.groups()
    return round(float(number) * SIZE_MULTIPLIERS[unit])


def parse_time(text: str) -> float:
    """Return the seconds in a duration such as "90", "5m" or "1h30m"."""
    quantities = re.findall(QUANTITY_PATTERN, text.lower())
    unparsed_text = re.sub(QUANTITY_PATTERN, "", text.lower())
    units = [unit for _, unit in quantities]
    has_unknown_unit = any(unit not in SECONDS_PER_UNIT for unit in units)
    is_ambiguous = "" in units and len(units) > 1
    if not quantities or unparsed_text or has_unknown_unit or is_ambiguous:
        raise typer.BadParameter(f"{text} is not a time such as 90s, 5m or 1h30m")
    return sum(float(number) * SECONDS_PER_UNIT[unit] for number, unit in quantities)


def parse_frame_range(text: str) -> slice:
    match = re.fullmatch(FRAME_RANGE_PATTERN, text)
    if not match:
        raise typer.BadParameter(f"{text} is not a range such as 100:200, 100: or :200")
    start, stop = (int(bound) if bound else None for bound in match.groups())
    return slice(start, stop)


DEVICE = make_option("--device", "cuda, cuda:1, mps or cpu. The default is the first there is.")
FRAME_RANGE = make_option(
    "--frames", "Only frames A to B − 1, counted from 0.", "A:B", parser=parse_frame_range
)
AUTOENCODER = make_option("--autoencoder", "A file from train autoencoder, or a diffusers name or directory.")
PRECISION = make_option(
    "--precision",
    "How the model is stored: float16 (the default), float32, int8 for about half, or compact for a sixth.",
)
DECODER = make_option("--decoder", "The decoder. The default is NAME.decoder.safetensors.", "FILE")
RECEIPTS = make_option(
    "--receipts", "Where your receipts are kept. The default is beside your personal key.", "DIRECTORY"
)
ADDRESSES = make_option(
    "--to",
    "Encrypt to this address, so that only its key reads it. Repeatable.",
    "ADDRESS",
    panel=SECRET_PANEL,
)
KEEP_PRIVATE = make_flag("--keep-private", "Keep an image's location, serial numbers and maker notes.")
FORCE = make_flag("--force", "Replace outputs that exist.")
ModelOutput = Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The model; - for stdout.")]


def _build_training_settings(
    epochs: int | None = make_option("--epochs", "Passes over the frames or images.", panel=TRAINING_PANEL),
    seconds: float | None = make_option(
        "--time",
        "How long to take, such as 90s or 5m, in place of --epochs.",
        "TIME",
        parser=parse_time,
        panel=TRAINING_PANEL,
    ),
    seed: int = make_option("--seed", "Fixes training, never a secret.", default=0, panel=TRAINING_PANEL),
    device: str | None = DEVICE,
) -> Settings:
    return Settings(epochs=epochs, seconds=seconds, device=device, seed=seed)


TrainingSettings = Annotated[Settings, OptionGroup(_build_training_settings)]


def _build_fitting_settings(
    training_settings: TrainingSettings,
    size: int | None = make_option(
        "--size",
        "Parameters for the video, such as 3M, or NeRV's S, M or L. The default suits the clip.",
        "N",
        parser=parse_size,
        panel=TRAINING_PANEL,
    ),
    preset: str | None = make_option(
        "--preset", "fast (the default), or paper for StegaNeRV as published.", panel=TRAINING_PANEL
    ),
    max_segment_length: int | None = make_option(
        "--segment", "The longest segment of a long video: 300 by default.", "FRAMES", panel=TRAINING_PANEL
    ),
    cluster: str | None = make_option(
        "--cluster", "A Dask scheduler, whose workers fit the segments.", "ADDRESS", panel=TRAINING_PANEL
    ),
) -> Settings:
    return replace(training_settings, size=size, preset=preset, segment=max_segment_length, cluster=cluster)


FittingSettings = Annotated[Settings, OptionGroup(_build_fitting_settings)]


def _open_reporter(
    context: typer.Context, as_json: bool = make_flag("--json", "Print each result as a line of JSON.")
) -> TerminalReporter:
    """Return the command's reporter, after checking that its parameters do not conflict over a stream.

    The check is here because every command with a result takes a reporter.
    """
    stdin_count = 0
    stdout_count = 0
    for name, value in context.params.items():
        values = value if isinstance(value, tuple | list) else [value]
        if name in STDOUT_PARAMETERS:
            stdout_count += values.count(STDIO_PATH)
        elif name not in NON_STDIN_PARAMETERS:
            stdin_count += values.count(STDIO_PATH)
    if as_json and stdout_count:
        raise InputError("the output and --json both write to stdout", "Write the output to a file.")
    if stdin_count > 1:
        raise InputError(
            f"{stdin_count} inputs read from stdin; expected at most 1", "Give the others as files."
        )
    return context.with_resource(closing(TerminalReporter(as_json, is_stdout_reserved=stdout_count > 0)))


Reporter = Annotated[TerminalReporter, OptionGroup(_open_reporter)]
