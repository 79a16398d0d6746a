"""Training the autoencoder on a directory of images."""

import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import cast

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn import functional

from stegacli.calls import wrap_api_call
from stegacli.errors import InputError
from stegacli.files.inputs import Input, PathLike
from stegacli.files.outputs import Output, OutputDestination
from stegacli.files.transaction import write_outputs
from stegacli.media.image.image_io import limit_size, read_image_metadata
from stegacli.metrics import convert_mse_to_psnr
from stegacli.perceptual.autoencoder import (
    STRIDE,
    Autoencoder,
    AutoencoderHeader,
    dump_autoencoder,
    load_autoencoder,
)
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.image.dct_qim.joint_training import compute_joint_loss
from stegacli.settings import Settings
from stegacli.training.crops import sample_random_crops
from stegacli.training.devices import select_device, use_full_precision, use_seed
from stegacli.training.image_dataset import list_training_images, load_training_image
from stegacli.training.loop import (
    StepResult,
    TrainingBudget,
    create_network_optimizers,
    generate_shuffled_indices,
    run_training,
)
from stegacli.training.weights import round_weights

CROP_SIDE = 48
BATCH_SIZE = 12
# Each image is loaded at both of these sizes.
LONG_SIDES = (512, 256)
# An epoch is one batch per image.
DEFAULT_EPOCH_COUNT = 25
LEARNING_RATE = 4e-3
DEFAULT_JOINT_EPOCH_COUNT = 8
JOINT_LEARNING_RATE = 1e-3
# A random pattern stands in for a mark during reconstruction training.
PATTERN_AMPLITUDE = 5 / 255
PATTERN_SIDE = CROP_SIDE * 3 // 8
# The gains of the encoder and the generator are measured with noise, on part of each batch.
PROBE_NOISE_STD = 0.01
PROBE_BATCH_SIZE = BATCH_SIZE // 4
GAIN_PENALTY_WEIGHT = 0.5
MAX_EVALUATED_IMAGE_COUNT = 50


@dataclass(frozen=True)
class TrainResult:
    """The result of `train_autoencoder`."""

    model: Path | None
    # Of the reconstructed training images; None for a joint model, which reconstructs none.
    psnr: float | None
    parameters: int
    seconds: float


@wrap_api_call
def train_autoencoder(
    folder: PathLike,
    output: OutputDestination = "autoencoder.safetensors",
    *,
    joint: bool = False,
    settings: Settings | None = None,
    force: bool = False,
    progress: Progress = NO_PROGRESS,
) -> TrainResult:
    """Train an autoencoder to reconstruct the images in `folder`, and write it to `output`.

    With `joint`, fine-tune the bundled autoencoder to regenerate a mark in those images instead.
    """
    start_time = time.monotonic()
    settings = settings or Settings()
    device = select_device(settings.device)
    model_output = Output.for_model(output, force)
    images = _load_images(Input.from_source(folder), progress)
    with use_seed(settings.seed):
        model = Autoencoder(AutoencoderHeader()).to(device)
        if joint:
            model.load_state_dict(cast(Autoencoder, load_autoencoder(None, device)).state_dict())
        _fit_model(model, images, joint, settings, device, progress)
    round_weights(model)
    psnr_db = None if joint else _measure_reconstruction_psnr(model, images, device)
    write_outputs({model_output: dump_autoencoder(model)})
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    return TrainResult(model_output.path, psnr_db, parameter_count, time.monotonic() - start_time)


def _load_images(directory: Input, progress: Progress) -> list[Tensor]:
    """Return the images in `directory`, each at every size of LONG_SIDES that contains a crop."""
    paths = list_training_images(directory, progress)
    images = []
    for source in progress.track("Reading images", map(Input, paths), len(paths)):
        for long_side in LONG_SIDES:
            size = limit_size(read_image_metadata(source).size, long_side)
            width, height = (side - side % STRIDE for side in size)
            if min(width, height) >= CROP_SIDE:
                images.append(load_training_image(source, (width, height)))
    if not images:
        raise InputError(
            f"{directory}: has no image of at least {CROP_SIDE}×{CROP_SIDE} pixels", "Add larger images."
        )
    return images


def _fit_model(
    model: Autoencoder,
    images: list[Tensor],
    is_joint: bool,
    settings: Settings,
    device: torch.device,
    progress: Progress,
) -> None:
    def compute_loss(image_index: int) -> StepResult:
        if is_joint:
            # Neighboring entries differ in size, and joint training uses the smaller size.
            image = min(images[image_index : image_index + 2], key=Tensor.numel)
            return compute_joint_loss(model, image, device)
        crops = sample_random_crops(images, image_index, BATCH_SIZE, CROP_SIDE)
        return _compute_reconstruction_loss(model, crops.to(device))

    default_epoch_count = DEFAULT_JOINT_EPOCH_COUNT if is_joint else DEFAULT_EPOCH_COUNT
    epoch_count = settings.epochs or default_epoch_count
    step_count = epoch_count * len(images) // len(LONG_SIDES) + 1
    learning_rate = JOINT_LEARNING_RATE if is_joint else LEARNING_RATE
    optimizers = create_network_optimizers(model.parameters(), learning_rate)
    with threadpool_limits(1, "blas"):
        run_training(
            compute_loss,
            generate_shuffled_indices(len(images)),
            optimizers,
            TrainingBudget(step_count, settings.seconds),
            progress,
            "Training",
        )


def _compute_reconstruction_loss(model: Autoencoder, crops: Tensor) -> StepResult:
    """Return the reconstruction loss of `crops` with a mark-like pattern added, plus a gain penalty.

    The penalty is the sum of the squared noise gains of the encoder and the generator. Each inverts the
    other, so the sum is least when every gain is 1, and then a search in the latent converges in a few steps.
    """
    pattern = torch.randn(len(crops), 3, PATTERN_SIDE, PATTERN_SIDE).to(crops.device)
    crops = crops + PATTERN_AMPLITUDE * functional.interpolate(
        pattern, (CROP_SIDE, CROP_SIDE), mode="bicubic"
    )
    latents = model.encode(crops)
    reconstructions = model.generate(latents)
    mse = functional.mse_loss(reconstructions, crops)

    noise_energy = latents[:PROBE_BATCH_SIZE].numel() * PROBE_NOISE_STD**2
    gain_penalty = torch.zeros_like(mse)
    stages = (model.encode, crops, latents), (model.generate, latents.detach(), reconstructions)
    for run_stage, inputs, outputs in stages:
        probe_inputs = inputs[:PROBE_BATCH_SIZE]
        noise = PROBE_NOISE_STD * torch.randn(probe_inputs.shape).to(inputs.device)
        output_noise = run_stage(probe_inputs + noise) - outputs[:PROBE_BATCH_SIZE]
        gain_penalty += output_noise.square().sum() / noise_energy
    return StepResult(mse.log() + GAIN_PENALTY_WEIGHT * gain_penalty, mse * 255**2)


def _measure_reconstruction_psnr(model: Autoencoder, images: list[Tensor], device: torch.device) -> float:
    """Return the mean PSNR in dB over an evenly spaced subset of `images`."""
    psnrs_db = []
    with use_full_precision():
        for image in images[:: 1 + len(images) // MAX_EVALUATED_IMAGE_COUNT]:
            batch = image[None].to(device)
            reconstruction = model.generate(model.encode(batch / 255)).clamp(0, 1).mul(255).round()
            psnrs_db.append(convert_mse_to_psnr((reconstruction - batch).square().mean().item()))
    return fmean(psnrs_db)
