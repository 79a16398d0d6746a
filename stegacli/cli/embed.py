"""The embed command, which writes either an ordinary video or a model and its decoder."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

import stegacli
from stegacli.cli import keys, options
from stegacli.cli.formatting import format_count, format_duration
from stegacli.cli.parsing import CommandRegistry, OptionGroup, make_flag, make_option, make_output_option
from stegacli.errors import InputError, ReadBackError
from stegacli.files.suffixes import VIDEO_SUFFIXES
from stegacli.settings import PaperOptions, Settings

if TYPE_CHECKING:
    from stegacli import EmbedResult, VideoEmbedResult

PAYLOAD_PANEL = "What to embed (give any)"
PAPER_PANEL = "With --preset paper"

commands = CommandRegistry()


def _build_paper_options(
    mask: str | None = make_option("--mask", "gradient (the default), update or none.", panel=PAPER_PANEL),
    alpha: float | None = make_option("--alpha", "The mask's power; 3 by default.", panel=PAPER_PANEL),
    rising_alpha: bool = make_flag("--rising-alpha", "Let α grow from stage to stage.", panel=PAPER_PANEL),
    attention: str | None = make_option(
        "--attention", "A file from train attention, or none.", "FILE", panel=PAPER_PANEL
    ),
    decoder_optimizer: str | None = make_option(
        "--decoder-optimiser", "muon (the default), or the paper's adam.", panel=PAPER_PANEL
    ),
) -> PaperOptions | None:
    """Return the StegaNeRV options, or None if the command line sets none of them."""
    values: dict[str, Any] = {
        "mask": mask,
        "alpha": alpha,
        "decoder_optimiser": decoder_optimizer,
        "rising_alpha": True if rising_alpha else None,
        "attention": False if attention == "none" else attention,
    }
    overrides = {name: value for name, value in values.items() if value is not None}
    return PaperOptions(**overrides) if overrides else None


@commands.command("embed")
def embed_in_video(
    paper_options: Annotated[PaperOptions | None, OptionGroup(_build_paper_options)],
    secret: keys.AnySecret,
    settings: options.FittingSettings,
    reporter: options.Reporter,
    video: Annotated[str, typer.Argument(help="A video, or a model from fit; - for stdin.")],
    # A shell expands `--hide *.png` to one option value and further positional arguments.
    more: list[str] | None = typer.Argument(None, hidden=True, metavar=""),
    image_paths: list[str] | None = make_option(
        "--hide", "Images or videos, or directories of them.", "PATH", panel=PAYLOAD_PANEL
    ),
    signature_text: str | None = make_option(
        "--sign", "Up to 32 bytes that survive re-encoding.", "TEXT", panel=PAYLOAD_PANEL
    ),
    attachment_paths: list[str] | None = make_option(
        "--attach", "Files or directories, byte for byte.", "PATH", panel=PAYLOAD_PANEL
    ),
    output: str = make_output_option(
        "An .mp4 or .mkv, or else a model; - for stdout.", "FILE", default="model.safetensors"
    ),
    survive: str | None = make_option(
        "--survive", "For a video as the output: upload (the default), or none for more capacity."
    ),
    decoder_path: str | None = options.DECODER,
    source_path: str | None = make_option("--source", "The video that a given model was fitted to.", "VIDEO"),
    precision: str | None = options.PRECISION,
    receipt_directory: str | None = options.RECEIPTS,
    addresses: list[str] | None = options.ADDRESSES,
    discard: bool = make_flag(
        "--discard", "Go on even if an earlier mark or attachment is lost, or the video is damaged."
    ),
    force: bool = options.FORCE,
) -> None:
    """Put pictures, a signature or files in a video. Writes an ordinary video, or a model and its decoder."""
    image_paths, attachment_paths = _assign_extra_paths(image_paths or [], attachment_paths or [], more or [])
    settings = replace(settings, paper=paper_options)

    if survive is not None or Path(output).suffix.lower() in VIDEO_SUFFIXES:
        _reject_model_options(output, settings, decoder=decoder_path, source=source_path, precision=precision)
        video_result = stegacli.video_embed(
            video,
            output,
            attach=attachment_paths,
            hide=image_paths,
            sign=signature_text,
            receipts=receipt_directory,
            to=addresses or (),
            survive="upload" if survive is None else survive,
            key=secret.resolve_key(confirm=True),
            discard=discard,
            force=force,
            progress=reporter,
        )
        reporter.report_result(video_result, *_summarize_video(video_result))
        return

    try:
        model_result = stegacli.embed(
            video,
            image_paths,
            output,
            sign=signature_text,
            receipts=receipt_directory,
            to=addresses or (),
            attach=attachment_paths,
            precision=precision,
            discard=discard,
            key=secret.load_explicit_key(),
            decoder=decoder_path,
            passphrase=secret.read_passphrase(confirm=True),
            source=source_path,
            settings=settings,
            force=force,
            progress=reporter,
        )
    except ReadBackError as error:
        failed_result = cast("EmbedResult | None", error.result)
        if failed_result:
            reporter.report_result(failed_result, *_describe_quality(failed_result), error=str(error))
        raise
    reporter.report_result(model_result, *_summarize_model(model_result, has_new_images=bool(image_paths)))


def _assign_extra_paths(
    image_paths: list[str], attachment_paths: list[str], extra_paths: list[str]
) -> tuple[list[str], list[str]]:
    """Return the paths of --hide and --attach, with `extra_paths` added to the only one that is used."""
    if extra_paths and bool(image_paths) == bool(attachment_paths):
        raise InputError(
            f"{extra_paths[0]}: belongs to no option", "Put --hide or --attach before each path."
        )
    if image_paths:
        return image_paths + extra_paths, attachment_paths
    return image_paths, attachment_paths + extra_paths


def _reject_model_options(output: str, settings: Settings, **option_values: str | None) -> None:
    """Raise `InputError` if one of `option_values` or `settings` is set: they apply only to a model."""
    # The field `seconds` is the only one whose name differs from its flag.
    values = {**option_values, "time": settings.seconds, **vars(replace(settings, seconds=None))}
    for name, value in values.items():
        if value:
            label = "the options of --preset paper" if name == "paper" else f"--{name}"
            raise InputError(f"{output}: is an ordinary video, which needs no model", f"Leave out {label}.")


def _describe_signature(text: str) -> str:
    return f'Every frame is signed "{text}". stegacli verify reads that with your key.'


def _summarize_video(result: "VideoEmbedResult") -> list[str]:
    lines = [f"Wrote {result.output or 'the video'} in {format_duration(result.seconds)}."]
    if result.attachments:
        lines.append(
            f"It carries {format_count(len(result.attachments), 'file')} in {result.payload_bytes:,} bytes, "
            f"read back exactly. The mark is at {result.mark_psnr:.1f} dB. stegacli reveal needs the key."
        )
        if result.survive == "none":
            lines.append("Pass it on unchanged: a re-encoded copy may lose them.")
    if result.signature is not None:
        lines.append(_describe_signature(result.signature))
    return lines


def _describe_quality(result: "EmbedResult") -> list[str]:
    lines = []
    if result.pictures:
        lines.append(
            f"Hid {format_count(len(result.pictures), 'image')}, and read them back at "
            f"{result.hidden_psnr:.1f} dB (worst {result.worst_psnr:.1f}): close, not exact."
        )
    if result.unpaired_psnr is not None:
        lines.append(f"From frames that hide nothing, the decoder reaches {result.unpaired_psnr:.1f} dB.")
    video_quality = f"{result.video_psnr:.2f} dB"
    if result.video_psnr_estimated:
        video_quality = f"about {video_quality}"
    if result.worst_patch_psnr:
        video_quality += f" ({result.worst_patch_psnr:.1f} in a frame's worst patch)"
    lines.append(
        f"The video is at {video_quality} in {result.precision}; "
        f"before, {result.clean_psnr:.2f}. It took {format_duration(result.seconds)}."
    )
    return lines


def _summarize_model(result: "EmbedResult", has_new_images: bool) -> list[str]:
    lines = _describe_quality(result)
    if result.pictures:
        lines.append("For exact files, use --attach.")
    if result.kept_pictures:
        if has_new_images:
            decoder_clause = "only the earlier decoder reveals: keep that too"
        else:
            decoder_clause = "the new decoder reveals"
        lines.append(
            f"Kept {format_count(result.kept_pictures, 'earlier hidden image')}, which {decoder_clause}."
        )
    if result.signature is not None:
        lines.append(_describe_signature(result.signature))
    if result.attachments:
        attachment_count_text = format_count(len(result.attachments), "attachment")
        lines.append(f"The weights hold {attachment_count_text}, read back exactly.")
    advice = f"Share {result.model or 'the model'}."
    if result.decoder:
        advice += f" Keep {result.decoder} secret: it reveals what is hidden."
    lines.append(advice)
    return lines
