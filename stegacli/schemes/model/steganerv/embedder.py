"""Joint fine-tuning of a NeRV and a U-Net, which decodes one hidden image from each frame."""

import copy
from collections.abc import Callable
from functools import lru_cache, partial
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from stegacli.errors import InputError
from stegacli.media.image.image_io import (
    Pixels,
    Size,
    add_alpha_channel,
    limit_size,
    read_image_metadata,
    read_srgb_pixels,
)
from stegacli.metrics import psnr
from stegacli.nerv.fitting.job import TrainingJob
from stegacli.nerv.fitting.time_budget import ThroughputEstimate
from stegacli.nerv.model import NervModel, load_model
from stegacli.nerv.nerv import Nerv
from stegacli.progress import EmbeddingLoad, PlannedImage
from stegacli.schemes.attachments.image_names import NamedImage
from stegacli.schemes.model.decoder import MIN_MATCH_PSNR_DB, DecoderPart, UnetShape
from stegacli.schemes.model.embedder import HiddenImageEmbedding, ModelSaver
from stegacli.schemes.model.image_matching import build_hidden_image_metadata
from stegacli.schemes.model.overlay import SegmentOverlay
from stegacli.schemes.model.steganerv.attention import DEFAULT_ATTENTION_PATH, load_attention
from stegacli.schemes.model.steganerv.extractor import MAX_IMAGE_SIDE, FrameFingerprinter, SteganervExtractor
from stegacli.schemes.model.steganerv.mask import register_mask_hooks
from stegacli.schemes.model.steganerv.objectives import (
    compute_frame_loss,
    compute_l1_ssim_loss,
    convert_to_batch,
)
from stegacli.schemes.model.steganerv.unet import SteganervUnet
from stegacli.settings import PaperOptions
from stegacli.training.devices import use_fast_precision, use_full_precision
from stegacli.training.loop import (
    StepResult,
    compute_cosine_rate,
    create_network_optimizers,
    measure_step_seconds,
)

JOINT_TUNING_STAGE = "Tuning both together"
DECODER_FITTING_STAGE = "Fitting the decoder"
# The step count of each stage, as a fraction of the fit's step count.
JOINT_STEP_FRACTION = 0.3
DECODER_STEP_FRACTION = 0.4
NETWORK_LEARNING_RATE = 1e-2
DECODER_LEARNING_RATE = 1e-4
ADAM_BETAS = (0.9, 0.99)
MUON_LEARNING_RATE = 2e-3
# The U-Net's target for a frame without a hidden image: uniform gray, on a scale from 0 to 1.
BLANK_VALUE = 0.5
BLANK_LOSS_WEIGHT = 0.1
# An output counts as showing an image if its PSNR exceeds that of the blank by this much.
BLANK_MARGIN_DB = 2
# The fraction of steps that include the source frame. It is much easier to distinguish from the stego frame
# than the clean fit's frame is.
SOURCE_STEP_FRACTION = 0.2
INPUT_CACHE_BYTES = 300_000_000
# An input has three float32 channels.
INPUT_BYTES_PER_PIXEL = 12

# Both take a frame index. An `InputLoader` returns the preprocessed frame that the U-Net reads.
FrameLoader = Callable[[int], Pixels]
InputLoader = Callable[[int], Tensor]


class SteganervEmbedder:
    """A `HiddenImageEmbedder` that fine-tunes the network, with one image in each frame."""

    def __init__(
        self,
        model: NervModel,
        named_images: list[NamedImage],
        job: TrainingJob,
        throughput: ThroughputEstimate,
    ) -> None:
        if job.frame_source is None:
            raise InputError(
                f"{model.source}: the preset paper needs the source video to fine-tune the model",
                "Name it with --source.",
            )
        _check_model_capacity(model, len(named_images))
        self._model = model
        self._options = job.settings.paper or PaperOptions()
        self._source_frames = job.frame_source.load_frames(range(len(model)))
        self.frame_count = len(model)

        original_sizes = [read_image_metadata(image.source).size for image in named_images]
        sizes = [limit_size(size, MAX_IMAGE_SIDE) for size in original_sizes]
        self.images = _read_images(named_images, sizes)
        planned_images = tuple(
            PlannedImage(image.name, original_size, size, 1)
            for image, original_size, size in zip(named_images, original_sizes, sizes, strict=True)
        )
        self.payload_summary = EmbeddingLoad(planned_images, 0, len(planned_images) / len(model))

        unet_shape = UnetShape(
            widths=self._options.widths,
            planes=self.images[0].shape[2],
            attention=self._options.attention is not False,
        )
        self._part = DecoderPart(pictures=build_hidden_image_metadata(named_images, sizes), unet=unet_shape)
        self._unet = self._create_unet(unet_shape)
        self._schedule_training(job, throughput)

    def _create_unet(self, shape: UnetShape) -> SteganervUnet:
        unet = SteganervUnet(shape)
        attention = self._options.attention
        if attention is not False:
            unet.attention = load_attention(DEFAULT_ATTENTION_PATH if attention is True else attention)
        unet.to(self._model.device)
        unet.calibrate_normalization(self._convert_to_device_batch(self._source_frames[0]))
        return unet

    def _schedule_training(self, job: TrainingJob, throughput: ThroughputEstimate) -> None:
        """Time a training step on a copy of the U-Net, and add both stages to the job's time budget."""
        trial_unet = copy.deepcopy(self._unet)
        load_source_input = self._create_input_loader(self._source_frames.__getitem__)
        trial_inputs = [load_source_input(0)] * 3
        decoder_step_seconds = measure_step_seconds(
            lambda: self._compute_decoder_step(trial_unet, 0, trial_inputs),
            self._create_decoder_optimizers(trial_unet),
        )
        joint_step_seconds = 3 * throughput.seconds_per_step + decoder_step_seconds

        fit_step_count = job.method.count_fit_steps(self.frame_count, job.settings.epochs)
        joint_step_count = max(1, round(JOINT_STEP_FRACTION * fit_step_count))
        decoder_step_count = max(1, round(DECODER_STEP_FRACTION * fit_step_count))
        job.time_budget.add_stage(JOINT_TUNING_STAGE, joint_step_count, joint_step_seconds)
        job.time_budget.add_stage(DECODER_FITTING_STAGE, decoder_step_count, decoder_step_seconds)
        finalization_seconds_per_frame = throughput.seconds_per_step + decoder_step_seconds
        job.time_budget.finalization_seconds += self.frame_count * finalization_seconds_per_frame

    def embed_images(self, job: TrainingJob, save_model: ModelSaver) -> HiddenImageEmbedding:
        """Tune the network and the U-Net jointly, save the model, then train the U-Net alone.

        The U-Net also learns to output a blank for unpaired frames: those of the source and of the clean fit.
        """
        unpaired_frame_loaders = [self._source_frames.__getitem__, self._model.render_frame]
        unpaired_input_loaders = [self._create_input_loader(loader) for loader in unpaired_frame_loaders]
        model_file = save_model(partial(self._tune_jointly, unpaired_input_loaders))
        saved_model = load_model(model_file, self._model.device)
        self._train_decoder(job, saved_model, unpaired_input_loaders)

        fingerprinter = FrameFingerprinter(saved_model.shape)
        fingerprints = torch.stack([fingerprinter(frame) for frame in saved_model.render_frames()])
        extractor = SteganervExtractor(saved_model.shape, self._part, self._unet, fingerprints)
        return self._evaluate_extractor(extractor, unpaired_frame_loaders)

    def _tune_jointly(
        self,
        unpaired_input_loaders: list[InputLoader],
        overlay: SegmentOverlay,
        frame_range: range,
        job: TrainingJob,
    ) -> None:
        network = overlay.segment.network
        assert isinstance(network, Nerv)

        def compute_joint_step(frame_index: int) -> StepResult:
            # The network runs in float32. In bfloat16, the U-Net would learn to detect that format's rounding
            # instead of the embedded change.
            frame = network(frame_index)
            source_frame = torch.from_numpy(self._source_frames[frame_index]).to(frame.device)
            video_step = compute_frame_loss(frame, source_frame)

            # The levels are rounded with a straight-through gradient.
            levels = 256 * frame + 128
            stego_input = self._unet.preprocess_frames(
                convert_to_batch(levels + (levels.round() - levels).detach())
            )
            unpaired_inputs = [load_input(frame_index) for load_input in unpaired_input_loaders]
            decoder_step = self._compute_decoder_step(
                self._unet, frame_index, [stego_input, *unpaired_inputs]
            )
            return StepResult((video_step.loss + decoder_step.loss) / 2, decoder_step.error)

        network_optimizer = torch.optim.Adam(
            network.parameters(), NETWORK_LEARNING_RATE, ADAM_BETAS, fused=True
        )
        register_mask_hooks(network_optimizer, network.stage_parameters, self._options)
        optimizers = [network_optimizer, *self._create_decoder_optimizers(self._unet)]
        job.train_stage(
            JOINT_TUNING_STAGE, compute_joint_step, len(frame_range), optimizers, schedule=compute_cosine_rate
        )

    def _train_decoder(
        self, job: TrainingJob, saved_model: NervModel, unpaired_input_loaders: list[InputLoader]
    ) -> None:
        """Train the U-Net alone, on the frames exactly as `saved_model` renders them."""
        input_loaders = [self._create_input_loader(saved_model.render_frame), *unpaired_input_loaders]

        def compute_step(frame_index: int) -> StepResult:
            inputs = [load_input(frame_index) for load_input in input_loaders]
            return self._compute_decoder_step(self._unet, frame_index, inputs)

        optimizers = self._create_decoder_optimizers(self._unet)
        job.train_stage(DECODER_FITTING_STAGE, compute_step, len(saved_model), optimizers)

    def _evaluate_extractor(
        self, extractor: SteganervExtractor, unpaired_frame_loaders: list[FrameLoader]
    ) -> HiddenImageEmbedding:
        """Return the embedding with its required PSNRs. It fails if unpaired frames also give the images."""
        unpaired_psnr_db = max(
            self._measure_mean_psnr(extractor, loader) for loader in unpaired_frame_loaders
        )
        if self._options.keep_failed:
            return HiddenImageEmbedding(extractor, [0] * len(self.images), unpaired_psnr_db)

        # This method converges slowly, so a low PSNR is accepted if it is clearly above that of a blank.
        blank_psnrs_db = [_compute_blank_psnr(image) for image in self.images]
        min_psnrs_db = [min(MIN_MATCH_PSNR_DB, psnr_db + BLANK_MARGIN_DB) for psnr_db in blank_psnrs_db]
        failure_reason = ""
        if unpaired_psnr_db > fmean(blank_psnrs_db) + BLANK_MARGIN_DB:
            failure_reason = "the decoder also produces the images from frames that hide nothing"
        return HiddenImageEmbedding(extractor, min_psnrs_db, unpaired_psnr_db, failure_reason)

    def _measure_mean_psnr(self, extractor: SteganervExtractor, load_frame: FrameLoader) -> float:
        """Return the mean PSNR of the images that `extractor` decodes from the frames of `load_frame`."""
        return fmean(
            psnr(extractor.decode_image(load_frame(index), index), image)
            for index, image in enumerate(self.images)
        )

    def _compute_decoder_step(
        self, unet: SteganervUnet, frame_index: int, inputs: list[Tensor]
    ) -> StepResult:
        """Return the U-Net's loss on `inputs`: the stego, source and clean frames, in that order."""
        if torch.rand(()) > SOURCE_STEP_FRACTION:
            stego_input, _, clean_input = inputs
            inputs = [stego_input, clean_input]
        image = self._convert_to_device_batch(self.images[frame_index % len(self.images)])
        height, width = image.shape[2:]
        with use_fast_precision(image.device):
            outputs = unet(torch.cat(inputs), (width, height))

        # With `image_step` alone, the easiest solution is to memorize the image and output it for any frame,
        # which leaves no gradient to embed it in the video. So `difference_step` scores the stego frame's
        # output minus the clean frame's.
        image_step = compute_l1_ssim_loss(outputs[:1], image)
        difference_step = compute_l1_ssim_loss(outputs[:1] - outputs[-1:] + BLANK_VALUE, image)
        blank_loss = (outputs[1:] - BLANK_VALUE).abs().mean()
        loss = (image_step.loss + difference_step.loss) / 2 + BLANK_LOSS_WEIGHT * blank_loss
        return StepResult(loss, image_step.error)

    def _create_decoder_optimizers(self, unet: SteganervUnet) -> list[Optimizer]:
        trainable_weights = [weight for weight in unet.parameters() if weight.requires_grad]
        if self._options.decoder_optimiser == "adam":
            return [torch.optim.Adam(trainable_weights, DECODER_LEARNING_RATE, ADAM_BETAS, fused=True)]
        return create_network_optimizers(trainable_weights, MUON_LEARNING_RATE)

    def _create_input_loader(self, load_frame: FrameLoader) -> InputLoader:
        """Return a loader that preprocesses the frames of `load_frame`, and caches `INPUT_CACHE_BYTES`."""
        width, height = self._model.size

        @lru_cache(INPUT_CACHE_BYTES // (INPUT_BYTES_PER_PIXEL * width * height))
        def load_input(frame_index: int) -> Tensor:
            with use_full_precision():
                return self._unet.preprocess_frames(self._convert_to_device_batch(load_frame(frame_index)))

        return load_input

    def _convert_to_device_batch(self, pixels: Pixels) -> Tensor:
        return convert_to_batch(torch.from_numpy(pixels).to(self._model.device))


def _check_model_capacity(model: NervModel, image_count: int) -> None:
    """Require a model with a single segment, and a frame for each image."""
    if image_count > len(model):
        raise InputError(
            f"{model.source}: has {len(model):,} frames for {image_count:,} images",
            "The preset paper hides one in each frame. Hide fewer, or use --preset fast.",
        )
    segment_count = len(model.segment_ranges)
    if segment_count > 1:
        raise InputError(
            f"{model.source}: has {segment_count:,} segments; the preset paper supports only one",
            "Give the video.",
        )


def _read_images(named_images: list[NamedImage], sizes: list[Size]) -> list[Pixels]:
    """Read each image at its size. If any has alpha, all get it, as one U-Net decodes all of them."""
    images = [read_srgb_pixels(image.source, size) for image, size in zip(named_images, sizes, strict=True)]
    if any(image.shape[2] == 4 for image in images):
        return [add_alpha_channel(image) for image in images]
    return images


def _compute_blank_psnr(image: Pixels) -> float:
    return psnr(image, np.full_like(image, round(255 * BLANK_VALUE)))
