"""Training the learned model on a directory of images: first on tiles, then at full size."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn

from stegacli.calls import wrap_api_call
from stegacli.errors import InputError
from stegacli.files import container
from stegacli.files.inputs import Input, PathLike
from stegacli.files.outputs import Output, OutputDestination
from stegacli.files.transaction import write_outputs
from stegacli.media.image.image_io import Pixels, read_image_metadata
from stegacli.metrics import psnr, ssim
from stegacli.perceptual.autoencoder import Autoencoder, AutoencoderHeader, LatentModel, load_autoencoder
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.image.learned.full_size_training import (
    LOSS_FUNCTIONS,
    FullSizeTrainer,
    quantize_to_8_bits,
)
from stegacli.schemes.image.learned.model import (
    MAX_AUTOENCODER_NAME_LENGTH,
    ImageModel,
    ImageModelHeader,
    check_model_size,
    draw_random_signs,
    measure_latent_shape,
)
from stegacli.schemes.image.learned.retriever import ResNetShape, load_pretrained_resnet
from stegacli.schemes.image.learned.tile_training import MAX_TILE_MARGIN, TileTrainer, get_latent_period
from stegacli.settings import Settings
from stegacli.training.checkpoints import Checkpoint, CheckpointFile
from stegacli.training.devices import select_device, use_full_precision, use_seed
from stegacli.training.image_dataset import list_training_images, load_training_image
from stegacli.training.loop import (
    StepResult,
    TrainingBudget,
    compute_trapezoid_rate,
    generate_shuffled_indices,
    run_training,
)
from stegacli.training.weights import round_weights, serialize_weights

DEFAULT_STEP_COUNT = 1500  # Used if neither epochs nor a time limit is given. An epoch is one step per image.
# The fraction of a step budget, or of a time budget, that goes to the full-size stage.
FULL_SIZE_STEP_FRACTION = 0.05
FULL_SIZE_TIME_FRACTION = 0.25
# The part of a time budget that is reserved for calibration and validation.
FINALIZATION_TIME_FRACTION = 0.2
MAX_FINALIZATION_SECONDS = 45
# Max pooling blurs the stem's features, so that only about this many values of a tile are recoverable.
MAX_BITS_WITH_POOLING = 256
VALIDATION_STRIDE = 10  # Without a validation directory, one image in this many is held out.
MAX_VALIDATION_IMAGES = 64
PAYLOADS_PER_IMAGE = 8
# With Adam's moments, a checkpoint of this many parameters is near the size limit for a file.
MAX_EMBEDDER_PARAMETERS = 150_000_000


@dataclass(frozen=True)
class ImageModelScores:
    """Metrics on the validation images, with the stego images quantized to 8 bits."""

    step: int
    bit_accuracy: float
    psnr: float
    ssim: float
    metameric: float


@dataclass(frozen=True)
class ImageModelResult(ImageModelScores):
    model: Path | None  # None for stdout.
    parameters: int
    seconds: float


@wrap_api_call
def train_image_model(
    folder: PathLike,
    output: OutputDestination = "image-model.safetensors",
    *,
    side: int = 256,
    bits: int = 200,
    loss: str = "metameric",
    autoencoder: str | None = None,
    retriever: str | ResNetShape | None = None,
    validation: PathLike | None = None,
    settings: Settings | None = None,
    force: bool = False,
    progress: Progress = NO_PROGRESS,
) -> ImageModelResult:
    """Train a model that embeds `bits` bits in images of `side`×`side` pixels, on the images in `folder`.

    `retriever` is the name of a pretrained ResNet, or the shape of one to train from scratch. The default
    is the shape of ResNet-50.
    """
    start_time = time.monotonic()
    settings = settings or Settings()
    check_model_size(side, bits)
    if loss not in LOSS_FUNCTIONS:
        raise InputError(f"--loss {loss} is unknown", f"Use one of: {', '.join(LOSS_FUNCTIONS)}.")
    device = select_device(settings.device)
    model_output = Output.for_model(output, force)
    training_paths, validation_paths = _split_dataset(Input.from_source(folder), validation, progress)
    frozen_autoencoder = load_autoencoder(autoencoder, device)

    with use_seed(settings.seed):
        model = create_image_model(
            side, bits, frozen_autoencoder, autoencoder, retriever or ResNetShape(), device
        )
        sources = progress.track("Reading images", map(Input, training_paths), len(training_paths))
        images = [_load_resized_image(source, side + MAX_TILE_MARGIN) for source in sources]
        validation_covers = torch.stack([_load_center_crop(path, side) for path in validation_paths]).to(
            device
        )
        _warn_if_over_capacity(model.header, progress)
        trainer = _TwoStageTrainer(
            TileTrainer(model, frozen_autoencoder, images, from_scratch=not isinstance(retriever, str)),
            FullSizeTrainer(model, frozen_autoencoder, images, loss),
            FULL_SIZE_TIME_FRACTION if settings.seconds else FULL_SIZE_STEP_FRACTION,
        )

        checkpoint_file = CheckpointFile(_get_checkpoint_path(model_output))
        dataset_fingerprint = [(path.name, path.stat().st_size) for path in training_paths]
        job_identity = (model.header, loss, retriever, settings.seed, dataset_fingerprint)
        checkpoint = Checkpoint(checkpoint_file, job_identity, trainer.state_dict, trainer.optimizers)
        if checkpoint.step:
            progress.note(f"Resuming from step {checkpoint.step:,} of {checkpoint_file.path}.")
            torch.default_generator.manual_seed(settings.seed + checkpoint.step)

        elapsed_seconds = time.monotonic() - start_time + checkpoint.seconds
        run_training(
            trainer.compute_step,
            generate_shuffled_indices(len(images)),
            trainer.optimizers,
            _compute_budget(settings, len(images), elapsed_seconds),
            progress,
            "Training",
            trainer.update_schedule,
            checkpoint,
        )
        trainer.finalize_model()
        round_weights(model)
        scores = _validate_model(model, frozen_autoencoder, validation_covers, int(trainer.steps), progress)

    write_outputs({model_output: container.serialize_tensors(model.header, serialize_weights(model))})
    checkpoint_file.path.unlink(missing_ok=True)
    return ImageModelResult(
        **vars(scores),
        model=model_output.path,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        seconds=time.monotonic() - start_time,
    )


def create_image_model(
    side: int,
    bit_count: int,
    autoencoder: LatentModel,
    autoencoder_name: str | None,
    retriever: str | ResNetShape,
    device: torch.device,
) -> ImageModel:
    """Return an untrained model for `autoencoder`. `retriever` is as for `train_image_model`."""
    latent_shape = measure_latent_shape(autoencoder, side, device)
    embedder_parameter_count = bit_count * math.prod(latent_shape)
    if embedder_parameter_count > MAX_EMBEDDER_PARAMETERS:
        raise InputError(
            f"the embedder would have {embedder_parameter_count:,} parameters; "
            f"the limit is {MAX_EMBEDDER_PARAMETERS:,}",
            "Use fewer --bits, or a smaller --side.",
        )
    pretrained_weights = None
    if isinstance(retriever, str):
        retriever, pretrained_weights = load_pretrained_resnet(retriever)

    header = ImageModelHeader(
        side=side,
        bits=bit_count,
        latent=latent_shape,
        retriever=retriever,
        max_pooling=bit_count <= MAX_BITS_WITH_POOLING,
        autoencoder=_describe_autoencoder(autoencoder, autoencoder_name),
    )
    model = ImageModel(header)
    if pretrained_weights:
        model.retriever.resnet.load_state_dict(pretrained_weights)
    if isinstance(autoencoder, Autoencoder):
        model.autoencoder = autoencoder
    model.retriever.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model.to(device)


class _TwoStageTrainer(nn.Module):
    """Runs both stages as one training run, so that they share a checkpoint.

    The names of its submodules and buffers are stored in that checkpoint.
    """

    steps: Tensor
    tile_steps: Tensor  # The length of the tile stage. It is 0 until that stage has ended.

    def __init__(
        self, tile_trainer: TileTrainer, full_size_trainer: FullSizeTrainer, full_size_fraction: float
    ) -> None:
        super().__init__()
        self.tiles = tile_trainer
        self.full_size = full_size_trainer
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("tile_steps", torch.tensor(0))
        self.optimizers = [*tile_trainer.optimizers, full_size_trainer.optimizer]
        self._tile_fraction = 1 - full_size_fraction
        self._completed_fraction = 0.0

    def compute_step(self, first_image_index: int) -> StepResult:
        if self._completed_fraction >= self._tile_fraction:
            self._end_tile_stage()
        self.steps += 1
        active_trainer = self.full_size if self.tile_steps else self.tiles
        return active_trainer.compute_step(first_image_index)

    def update_schedule(self, step: int, completed_fraction: float) -> float:
        """Record `completed_fraction`, and return the learning rate factor. Each stage has its trapezoid."""
        self._completed_fraction = completed_fraction
        if not self.tile_steps:
            return max(0, compute_trapezoid_rate(step, completed_fraction / self._tile_fraction))
        stage_step = step - int(self.tile_steps)
        stage_fraction = max(0, completed_fraction - self._tile_fraction) / (1 - self._tile_fraction)
        return compute_trapezoid_rate(stage_step, stage_fraction)

    def finalize_model(self) -> None:
        self._end_tile_stage()
        self.full_size.calibrate_model()

    def _end_tile_stage(self) -> None:
        if not self.tile_steps:
            self.tiles.transfer_weights(self.full_size.model)
            self.tile_steps.copy_(self.steps)


def _describe_autoencoder(autoencoder: LatentModel, name: str | None) -> AutoencoderHeader | str:
    """Return a stegacli autoencoder's header, or the last two components of a diffusers model's `name`."""
    if isinstance(autoencoder, Autoencoder):
        return autoencoder.header
    return "/".join(Path(name or "").parts[-2:])[-MAX_AUTOENCODER_NAME_LENGTH:]


def _warn_if_over_capacity(header: ImageModelHeader, progress: Progress) -> None:
    capacity_bits = header.latent[0] * get_latent_period(header) ** 2 // 2
    if header.bits > capacity_bits:
        progress.note(
            f"--bits is {header.bits:,}, but this autoencoder's latent has a capacity of about "
            f"{capacity_bits:,} bits. Expect errors."
        )


def _get_checkpoint_path(model_output: Output) -> Path:
    base_name = str(model_output.path or "image-model").removesuffix(".safetensors")
    return Path(f"{base_name}.checkpoint.safetensors")


def _compute_budget(settings: Settings, image_count: int, elapsed_seconds: float) -> TrainingBudget:
    """Return the budget of the training loop. `elapsed_seconds` includes that of an interrupted run."""
    step_count = settings.epochs * image_count if settings.epochs else DEFAULT_STEP_COUNT
    remaining_seconds = settings.seconds
    if remaining_seconds:
        remaining_seconds -= min(MAX_FINALIZATION_SECONDS, FINALIZATION_TIME_FRACTION * remaining_seconds)
        remaining_seconds -= elapsed_seconds
    return TrainingBudget(step_count, remaining_seconds)


def _validate_model(
    model: ImageModel, autoencoder: LatentModel, covers: Tensor, step: int, progress: Progress
) -> ImageModelScores:
    """Measure accuracy with PAYLOADS_PER_IMAGE payloads in each of `covers`, and quality with the first."""
    accuracies = []
    psnrs_db = []
    ssims = []
    metameric_losses = []
    with use_seed(0), use_full_precision():
        for cover in progress.track("Measuring", covers.split(1), len(covers)):
            signs = draw_random_signs(PAYLOADS_PER_IMAGE, model.header.bits, cover.device)
            stegos = quantize_to_8_bits(model.generate_stegos(cover, signs, autoencoder))
            is_correct = model.retriever(stegos) * signs > 0
            accuracies.append(is_correct.float().mean().item())
            metameric_losses.append(LOSS_FUNCTIONS["metameric"](stegos[:1], cover).item())
            stego_pixels = _convert_to_pixels(stegos[0])
            cover_pixels = _convert_to_pixels(cover[0])
            psnrs_db.append(psnr(stego_pixels, cover_pixels))
            ssims.append(ssim(stego_pixels, cover_pixels))
    return ImageModelScores(step, fmean(accuracies), fmean(psnrs_db), fmean(ssims), fmean(metameric_losses))


def _convert_to_pixels(image: Tensor) -> Pixels:
    """Convert `image`, (3, height, width) from 0 to 1, to a uint8 array of (height, width, 3)."""
    return (255 * image).round().byte().permute(1, 2, 0).cpu().numpy()


def _split_dataset(
    directory: Input, validation_directory: PathLike | None, progress: Progress
) -> tuple[list[Path], list[Path]]:
    """Return the paths of the training images and of the validation images. No image is in both lists."""
    image_paths = list_training_images(directory, progress)
    if validation_directory is None:
        validation_paths = image_paths[::VALIDATION_STRIDE]
    else:
        validation_paths = list_training_images(Input.from_source(validation_directory), progress)
    subsampling_stride = -(-len(validation_paths) // MAX_VALIDATION_IMAGES)
    validation_paths = validation_paths[::subsampling_stride]

    excluded_paths = {path.resolve() for path in validation_paths}
    training_paths = [path for path in image_paths if path.resolve() not in excluded_paths]
    if not training_paths:
        raise InputError(
            f"{directory}: has no training images left after the validation images are held out",
            "Add images.",
        )
    return training_paths, validation_paths


def _load_resized_image(source: Input, short_side: int) -> Tensor:
    """Load `source`, scaled to `short_side`. A panorama is compressed to an aspect ratio of 2."""
    width, height = read_image_metadata(source).size
    scale = short_side / min(width, height)
    max_length = 2 * short_side
    resized_width = round(min(width * scale, max_length))
    resized_height = round(min(height * scale, max_length))
    return load_training_image(source, (resized_width, resized_height))


def _load_center_crop(path: Path, side: int) -> Tensor:
    """Load the central square of the image at `path`, as (3, side, side) from 0 to 1."""
    image = _load_resized_image(Input(path), side)
    _, height, width = image.shape
    top = (height - side) // 2
    left = (width - side) // 2
    return image[:, top : top + side, left : left + side] / 255
