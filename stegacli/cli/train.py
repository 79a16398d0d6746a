"""The train commands."""

from typing import Annotated

import typer

import stegacli
from stegacli.cli import options
from stegacli.cli.formatting import format_duration
from stegacli.cli.parsing import CommandRegistry, make_flag, make_option
from stegacli.errors import InputError

PRETRAINED_RETRIEVER = "microsoft/resnet-50"
ImageDirectory = Annotated[str, typer.Argument(metavar="folder", help="A directory of images.")]

commands = CommandRegistry(help="Train the models that stegacli uses.")


@commands.command("autoencoder")
def train_autoencoder(
    settings: options.TrainingSettings,
    reporter: options.Reporter,
    image_directory: ImageDirectory,
    output: options.ModelOutput = "autoencoder.safetensors",
    joint: bool = make_flag("--joint", "Train it together with a mark, through JPEG. Best for image-embed."),
    force: bool = options.FORCE,
) -> None:
    """Train an autoencoder for the --autoencoder of image-embed and train image-model."""
    result = stegacli.train_autoencoder(
        image_directory, output, joint=joint, settings=settings, force=force, progress=reporter
    )
    psnr_clause = "" if result.psnr is None else f" to {result.psnr:.1f} dB"
    summary = f"Trained{psnr_clause} in {format_duration(result.seconds)}: {result.model or 'stdout'}"
    reporter.report_result(result, summary)


@commands.command("attention")
def train_attention(
    settings: options.TrainingSettings,
    reporter: options.Reporter,
    videos: Annotated[list[str], typer.Argument(help="Videos, or directories of frames.")],
    output: options.ModelOutput = "attention.safetensors",
    force: bool = options.FORCE,
) -> None:
    """Train StegaNeRV's attention module, for embed --preset paper --attention."""
    result = stegacli.train_attention(videos, output, settings=settings, force=force, progress=reporter)
    summary = (
        f"Trained from a loss of {result.first_loss:.5f} to {result.loss:.5f} "
        f"in {format_duration(result.seconds)}: {result.model or 'stdout'}"
    )
    reporter.report_result(result, summary)


@commands.command("image-model")
def train_image_model(
    settings: options.TrainingSettings,
    reporter: options.Reporter,
    image_directory: ImageDirectory,
    output: options.ModelOutput = "image-model.safetensors",
    side: int = make_option("--side", "The model's images are this many pixels square.", default=256),
    bit_count: int = make_option(
        "--bits", "What it carries. From 144 up, the payload is encrypted.", default=200
    ),
    loss: str = make_option("--loss", "metameric or mse.", default="metameric"),
    autoencoder: str | None = options.AUTOENCODER,
    pretrained: bool = make_flag(
        "--pretrained", f"Start the retriever from {PRETRAINED_RETRIEVER}, by download."
    ),
    retriever: str | None = make_option(
        "--retriever", "Start from another transformers ResNet, or a directory.", "NAME"
    ),
    validation_directory: str | None = make_option(
        "--validation", "Images to measure on. The default is every tenth.", "DIRECTORY"
    ),
    force: bool = options.FORCE,
) -> None:
    """Train the foveated paper's model, for image-embed --model. The same command resumes."""
    if pretrained and retriever:
        raise InputError(
            "--pretrained conflicts with --retriever", "Use --pretrained or --retriever, not both."
        )
    result = stegacli.train_image_model(
        image_directory,
        output,
        side=side,
        bits=bit_count,
        loss=loss,
        autoencoder=autoencoder,
        retriever=PRETRAINED_RETRIEVER if pretrained else retriever,
        validation=validation_directory,
        settings=settings,
        force=force,
        progress=reporter,
    )
    reporter.report_result(
        result,
        f"Trained for {result.step:,} steps in {format_duration(result.seconds)}: {result.model or 'stdout'}",
        f"On images held out, {result.bit_accuracy:.2%} of bits are right, at {result.psnr:.1f} dB, "
        f"SSIM {result.ssim:.3f} and a metameric loss of {result.metameric:.2g}.",
    )
