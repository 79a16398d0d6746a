"""Training of the analog codes and the denoiser, and embedding of the codes in the detail layer."""

import secrets
from itertools import chain

import torch
from torch import Tensor
from torch.optim import Optimizer

from stegacli.errors import InputError
from stegacli.files.container import Tensors
from stegacli.media.image.image_io import Pixels
from stegacli.media.video.frame_store import sample_frame_indexes
from stegacli.nerv import detail
from stegacli.nerv.fitting.job import TrainingJob
from stegacli.nerv.fitting.objectives import compute_log_error_loss
from stegacli.nerv.fitting.time_budget import ThroughputEstimate
from stegacli.nerv.model import NervModel
from stegacli.schemes.attachments.image_names import NamedImage
from stegacli.schemes.model.analog_jscc.allocation import allocate_codes
from stegacli.schemes.model.analog_jscc.extractor import (
    SECRET_BYTES,
    AnalogJsccExtractor,
    TileDenoiser,
    estimate_max_decoder_bytes,
    group_tiles_by_frame,
)
from stegacli.schemes.model.analog_jscc.spectrum import TileCodec
from stegacli.schemes.model.decoder import MIN_MATCH_PSNR_DB, DecoderPart
from stegacli.schemes.model.embedder import HiddenImageEmbedding, ModelSaver
from stegacli.schemes.model.image_matching import build_hidden_image_metadata
from stegacli.schemes.model.overlay import SegmentOverlay
from stegacli.training.devices import use_fast_precision
from stegacli.training.loop import (
    StepResult,
    create_adam_optimizer,
    create_network_optimizers,
    measure_step_seconds,
)

CODE_FITTING_STAGE = "Fitting the pictures"
CODE_EPOCHS = 10
MIN_CODE_STEPS = 300
# The limit on the pixels of all steps together. Large images train the denoiser in fewer epochs.
MAX_TRAINING_PIXELS = 150_000_000
MAX_DECODER_BYTES = 1_400_000
CODE_LEARNING_RATE = 0.02
DENOISER_LEARNING_RATE = 5e-3


class TrainableTileCode:
    """The code of one tile. Training changes its direction, while its norm keeps the allocated power."""

    def __init__(self, codec: TileCodec, pixels: Pixels, noise_std: float, device: torch.device) -> None:
        self.codec = codec
        self.raw_values = codec.encode_tile(pixels).to(device).requires_grad_()
        self._noise_std = noise_std
        self._allocated_norm = self.raw_values.detach().norm()
        self._target_planes = torch.from_numpy(pixels).to(device).permute(2, 0, 1)

    def get_normalized_values(self) -> Tensor:
        return self.raw_values * (self._allocated_norm / self.raw_values.norm().clamp_min(1e-6))

    def compute_error(self, denoiser: TileDenoiser) -> Tensor:
        """Return the mean squared error of the decoded tile, with simulated rounding noise in the code."""
        device = self.raw_values.device
        noise = self._noise_std * torch.randn(self.codec.code_length).to(device)
        linear_planes = self.codec.decode_tile(self.get_normalized_values() + noise)
        with use_fast_precision(device):
            denoised_planes = denoiser(linear_planes)
        return (denoised_planes + 128 - self._target_planes).square().mean()


def compute_code_step(codes: list[TrainableTileCode], denoiser: TileDenoiser) -> StepResult:
    """Return the mean log error of one frame's `codes`, weighted by code length."""
    total_length = sum(code.codec.code_length for code in codes)
    weighted_losses = []
    for code in codes:
        length_fraction = code.codec.code_length / total_length
        weighted_losses.append(compute_log_error_loss(code.compute_error(denoiser)).loss * length_fraction)
    loss = torch.stack(weighted_losses).sum()
    return StepResult(loss, loss.exp())


def create_code_optimizers(codes: list[TrainableTileCode], denoiser: TileDenoiser) -> list[Optimizer]:
    denoiser_optimizers = create_network_optimizers(denoiser.parameters(), DENOISER_LEARNING_RATE)
    code_optimizer = create_adam_optimizer([code.raw_values for code in codes], CODE_LEARNING_RATE)
    return [*denoiser_optimizers, code_optimizer]


class AnalogJsccEmbedder:
    """A `HiddenImageEmbedder` that adds patterns to the detail layer and leaves the network unchanged."""

    def __init__(
        self,
        model: NervModel,
        named_images: list[NamedImage],
        job: TrainingJob,
        throughput: ThroughputEstimate,
    ) -> None:
        self._model = model
        self._allocation = allocate_codes(named_images, model, job.progress)
        self.images = self._allocation.images
        self.frame_count = self._allocation.capacity.frame_count
        layout = self._allocation.layout
        self._part = DecoderPart(pictures=build_hidden_image_metadata(named_images, layout.image_sizes))
        decoder_bytes = estimate_max_decoder_bytes(self._part, layout)
        if decoder_bytes > MAX_DECODER_BYTES:
            raise InputError(
                f"the image names do not fit in a decoder: it would have up to {decoder_bytes:,} bytes; "
                f"the limit is {MAX_DECODER_BYTES:,}",
                "Shorten them, or hide fewer.",
            )
        self.payload_summary = self._allocation.summarize_payload(model)
        self._noise_std = detail.estimate_solver_noise(model.detail_depth + layout.depth)
        self._schedule_training(job)

    def _schedule_training(self, job: TrainingJob) -> None:
        """Time a training step on the first frame's tiles, and add the stage to the job's time budget."""
        tile_indices_by_frame = group_tiles_by_frame(self._allocation.layout.tiles)
        denoiser = TileDenoiser().to(self._model.device)
        trial_codes = []
        for tile_index in tile_indices_by_frame[0]:
            codec = self._allocation.spectra[tile_index].create_codec(1, self._noise_std)
            trial_codes.append(self._create_tile_code(tile_index, codec))
        step_seconds = measure_step_seconds(
            lambda: compute_code_step(trial_codes, denoiser), create_code_optimizers(trial_codes, denoiser)
        )
        steps_per_epoch = len(tile_indices_by_frame)
        step_count = self._count_training_steps(job, steps_per_epoch)
        job.time_budget.add_stage(CODE_FITTING_STAGE, step_count, step_seconds)
        job.time_budget.finalization_seconds += steps_per_epoch * step_seconds

    def _count_training_steps(self, job: TrainingJob, steps_per_epoch: int) -> int:
        pixels_per_epoch = sum(tile.area for tile in self._allocation.layout.tiles)
        max_step_count = MAX_TRAINING_PIXELS * steps_per_epoch // pixels_per_epoch
        default_step_count = min(max(CODE_EPOCHS * steps_per_epoch, MIN_CODE_STEPS), max_step_count)
        if not job.settings.epochs:
            return default_step_count
        requested_step_count = job.settings.epochs * steps_per_epoch
        if job.frame_source:
            # With a source video, `epochs` is meant for the fit, and can only shorten this stage.
            return min(requested_step_count, default_step_count)
        return requested_step_count

    def embed_images(self, job: TrainingJob, save_model: ModelSaver) -> HiddenImageEmbedding:
        """Train the codes and the denoiser on the images, then add the codes to each segment."""
        extractor = self._create_extractor(job)
        codes_by_frame = self._train_codes(job, extractor)

        def add_codes(overlay: SegmentOverlay, frame_range: range, _: TrainingJob) -> None:
            def get_projections(index_in_segment: int) -> Tensor:
                frame_index = frame_range[index_in_segment]
                return _modulate_frame_codes(extractor, frame_index, codes_by_frame.get(frame_index, []))

            overlay.add_patterns(extractor.patterns, get_projections)

        save_model(add_codes)
        return HiddenImageEmbedding(extractor, [MIN_MATCH_PSNR_DB] * len(self.images))

    def _create_extractor(self, job: TrainingJob) -> AnalogJsccExtractor:
        """Return an extractor with an untrained denoiser. A resumed `job` keeps its patterns and secret."""
        model = self._model
        frame_errors = model.frame_errors[: self.frame_count]
        codecs = self._allocation.create_codecs(frame_errors, model.size, self._noise_std)
        stored_tensors = job.resume_directory.load_or_compute("patterns", self._create_patterns)
        patterns = torch.tensor(stored_tensors["patterns"], device=model.device)
        secret = job.resume_directory.load_or_save_bytes("secret", secrets.token_bytes(SECRET_BYTES))
        denoiser = TileDenoiser().to(model.device)
        tiles = self._allocation.layout.tiles
        return AnalogJsccExtractor(model.shape, self._part, secret, patterns, tiles, codecs, denoiser)

    def _train_codes(
        self, job: TrainingJob, extractor: AnalogJsccExtractor
    ) -> dict[int, list[TrainableTileCode]]:
        """Train the extractor's denoiser together with the codes, and return the codes by frame index."""
        codes_by_frame = {}
        for frame_index, tile_indices in extractor.tile_indices_by_frame.items():
            codes_by_frame[frame_index] = [
                self._create_tile_code(tile_index, extractor.codecs[tile_index])
                for tile_index in tile_indices
            ]
        examples = list(codes_by_frame.values())
        optimizers = create_code_optimizers(list(chain.from_iterable(examples)), extractor.denoiser)
        job.train_stage(
            CODE_FITTING_STAGE,
            lambda example_index: compute_code_step(examples[example_index], extractor.denoiser),
            len(examples),
            optimizers,
        )
        return codes_by_frame

    def _create_patterns(self) -> Tensors:
        """Return new detail patterns that are orthogonal to those of the segments that will carry codes."""
        model = self._model
        existing_patterns = [
            model.locate_frame(frame_range.start)[0].detail_patterns
            for frame_range in model.segment_ranges
            if frame_range.start < self.frame_count
        ]
        base_frames = map(model.render_base_frame, sample_frame_indexes(self.frame_count))
        patterns = detail.create_low_energy_patterns(
            base_frames, self._allocation.layout.depth, torch.cat(existing_patterns)
        )
        return {"patterns": patterns.cpu().numpy()}

    def _create_tile_code(self, tile_index: int, codec: TileCodec) -> TrainableTileCode:
        tile = self._allocation.layout.tiles[tile_index]
        pixels = self.images[tile.image_index][tile.region]
        return TrainableTileCode(codec, pixels, self._noise_std, self._model.device)


def _modulate_frame_codes(
    extractor: AnalogJsccExtractor, frame_index: int, codes: list[TrainableTileCode]
) -> Tensor:
    """Return the target projections of the frame's blocks on the extractor's patterns: (blocks, depth)."""
    # The empty tensor allows for a frame without tiles, which carries only pilots and dither.
    frame_code = torch.cat(
        [extractor.patterns.new_zeros(0), *(code.get_normalized_values() for code in codes)]
    )
    projections = extractor.channel.modulate_code(frame_index, frame_code.detach().cpu().numpy())
    return torch.from_numpy(projections).to(frame_code.device).view(-1, len(extractor.patterns))
