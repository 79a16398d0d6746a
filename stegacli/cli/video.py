"""The commands fit and render."""

from typing import Annotated

import typer

import stegacli
from stegacli.cli import options
from stegacli.cli.formatting import format_count, format_duration, format_millions
from stegacli.cli.parsing import CommandRegistry, make_flag, make_option, make_output_option

commands = CommandRegistry()


@commands.command("fit")
def fit_model(
    settings: options.FittingSettings,
    reporter: options.Reporter,
    video: Annotated[str, typer.Argument(help="A video, or a directory of frames; - for stdin.")],
    output: options.ModelOutput = "model.safetensors",
    detail_depth: int = make_option(
        "--detail",
        "Values for each 16×16 block and frame, to hold what the network misses.",
        default=0,
        panel=options.TRAINING_PANEL,
    ),
    precision: str | None = options.PRECISION,
    discard: bool = make_flag("--discard", "Fit what is left of a damaged video."),
    force: bool = options.FORCE,
) -> None:
    """Fit a model to a video, with nothing hidden in it."""
    result = stegacli.fit(
        video,
        output,
        settings=settings,
        detail_depth=detail_depth,
        precision=precision or "float16",
        discard=discard,
        force=force,
        progress=reporter,
    )
    summary = (
        f"Fitted {format_millions(result.parameters)} parameters to {result.video_psnr:.2f} dB "
        f"({result.worst_patch_psnr:.1f} in a frame's worst patch) in {format_duration(result.seconds)}, "
        f"and wrote {result.model or 'them to stdout'}."
    )
    reporter.report_result(result, summary)


@commands.command("render")
def render_model(
    reporter: options.Reporter,
    model: Annotated[str, typer.Argument(help="A model; - for stdin.")],
    output: str | None = make_output_option(
        "An .mp4 to watch. Lossless: a directory, an .mkv (default: NAME.mkv), or - for stdout.", "PATH"
    ),
    frame_range: slice | None = options.FRAME_RANGE,
    device: str | None = options.DEVICE,
    force: bool = options.FORCE,
) -> None:
    """Play a model into a video, with its timing and audio, or into a folder of frames."""
    result = stegacli.render(model, output, frames=frame_range, device=device, force=force, progress=reporter)
    lines = [f"Rendered {format_count(result.frames, 'frame')} to {result.output or 'stdout'}."]
    if not result.lossless:
        lines.append("An .mp4 keeps a signature. Hidden images survive only in an .mkv or a directory.")
    reporter.report_result(result, *lines)
