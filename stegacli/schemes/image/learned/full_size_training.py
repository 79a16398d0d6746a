"""The second stage of training: the whole model on full-size images, with the loss of the paper."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from stegacli.perceptual.autoencoder import LatentModel
from stegacli.perceptual.metameric import MetamericLoss
from stegacli.schemes.image.learned.model import ImageModel, draw_random_signs
from stegacli.training.crops import sample_random_crops
from stegacli.training.devices import use_fast_precision, use_full_precision
from stegacli.training.loop import StepResult
from stegacli.training.resizing import resize_planes

LOSS_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "metameric": lambda stegos, covers: MetamericLoss(covers)(stegos).mean(),
    "mse": functional.mse_loss,
}
BATCH_PIXELS = 4 * 256**2
MAX_BATCH_SIZE = 32

RETRIEVER_LEARNING_RATE = 4e-7
EMBEDDER_LEARNING_RATE = 5e-6
MERGER_LEARNING_RATE = 1e-5
ENVELOPE_LEARNING_RATE = 0.05

ENVELOPE_SIDE = 8
# Without this limit, the metameric loss moves the whole mark to the borders, where it is visible to a viewer
# who looks at them.
MAX_ENVELOPE_LOG_GAIN = 0.4
# The log-likelihood ratios (LLRs) of the bits are scaled to these RMS values, during and after training.
TRAINING_LLR_RMS = 4
FINAL_LLR_RMS = 10
# This is λ times the image loss. It suits any loss and image size, because both terms are scale-invariant.
LOSS_WEIGHT = 0.015

TARGET_BIT_ERROR_RATE = 2e-5
MAX_GAIN_DB = 6  # Calibration may change the strength by this much, up or down, to reach the target.
GAIN_CANDIDATE_COUNT = 121
CALIBRATION_IMAGE_COUNT = 64
CALIBRATION_IMAGE_FRACTION = 0.85  # Only this fraction of the images counts: those with the fewest errors.


class FullSizeTrainer(nn.Module):
    """Fine-tunes `model` together with a spatial envelope of gains.

    The envelope is needed because the embedder has too many weights for them to change much in this stage.
    """

    def __init__(
        self, model: ImageModel, autoencoder: LatentModel, images: Sequence[Tensor], loss_name: str
    ) -> None:
        super().__init__()
        self.model = model
        self.envelope = nn.Parameter(model.embedder.weight.new_zeros(1, 1, ENVELOPE_SIDE, ENVELOPE_SIDE))
        self._images = images
        self._compute_image_loss = LOSS_FUNCTIONS[loss_name]
        # As an attribute, `autoencoder` would become a submodule, and be saved in every checkpoint.
        self._generate_stegos = partial(model.generate_stegos, autoencoder=autoencoder)
        self._batch_size = min(MAX_BATCH_SIZE, -(-BATCH_PIXELS // model.header.side**2))
        parameter_groups = [
            {"params": model.retriever.parameters(), "lr": RETRIEVER_LEARNING_RATE},
            {"params": model.embedder.parameters(), "lr": EMBEDDER_LEARNING_RATE},
            {"params": model.merger.parameters(), "lr": MERGER_LEARNING_RATE},
            {"params": [self.envelope], "lr": ENVELOPE_LEARNING_RATE},
        ]
        self.optimizer = torch.optim.Adam(parameter_groups, betas=(0.9, 0.99), fused=True)

    def compute_step(self, first_image_index: int) -> StepResult:
        """Return the loss and the 8-bit MSE of a batch that starts at `first_image_index`."""
        # A small batch would give worse normalization statistics than the tile stage did, so those stay
        # frozen. Only the later blocks of each stage, which have no statistics yet, update theirs.
        self.model.eval()
        for stage in self.model.retriever.resnet.encoder.stages:
            stage.layers[1:].train()

        covers, signs = self._sample_batch(first_image_index, self._batch_size)
        stegos = self._generate_stegos(covers, signs, gain=self._compute_envelope_gains())
        # This is a straight-through estimator: the gradient passes through the rounding unchanged.
        quantized_stegos = stegos + (quantize_to_8_bits(stegos) - stegos).detach()
        with use_fast_precision(covers.device):
            margins = signs * self.model.retriever(
                quantized_stegos.contiguous(memory_format=torch.channels_last)
            )
        # The LLRs are normalized, because scaling them up would lower the loss without improving accuracy.
        cross_entropy = functional.softplus(
            -TRAINING_LLR_RMS * margins / margins.square().mean().sqrt()
        ).mean()
        loss = cross_entropy + LOSS_WEIGHT * self._compute_image_loss(stegos, covers).log()
        return StepResult(loss, functional.mse_loss(quantized_stegos, covers) * 255**2)

    def calibrate_model(self) -> None:
        """Fold the envelope into the embedder, and make the mark as weak as the target error rate allows.

        Models that were trained with different losses can then be compared at equal accuracy.
        """
        model = self.model.eval()
        with use_full_precision():
            model.embedder.weight *= (
                self._compute_envelope_gains().expand(1, *model.header.latent).reshape(-1, 1)
            )
            mark_margins, cover_llrs = self._measure_llr_components()
            llr_offsets = cover_llrs.mean(0)
            gain = find_min_gain(mark_margins, cover_llrs - llr_offsets)
            model.embedder.weight *= gain
            model.retriever.head.bias.sub_(llr_offsets.to(model.embedder.weight.device))
            llr_rms = gain * mark_margins.square().mean().sqrt().item()
            for parameter in model.retriever.head.parameters():
                parameter.mul_(FINAL_LLR_RMS / llr_rms)

    def _measure_llr_components(self) -> tuple[Tensor, Tensor]:
        """Return what the mark adds to each bit's margin, and what the cover adds to its LLR: (images, bits).

        Embedding a payload and its complement in the same cover separates the two.
        """
        mark_margins = []
        cover_llrs = []
        for index in range(CALIBRATION_IMAGE_COUNT):
            covers, signs = self._sample_batch(index * len(self._images) // CALIBRATION_IMAGE_COUNT, 1)
            stego_pair = quantize_to_8_bits(self._generate_stegos(covers, torch.cat([signs, -signs])))
            payload_llrs, complement_llrs = self.model.retriever(stego_pair).cpu()
            mark_margins.append((payload_llrs - complement_llrs) / 2 * signs[0].cpu())
            cover_llrs.append((payload_llrs + complement_llrs) / 2)
        return torch.stack(mark_margins), torch.stack(cover_llrs)

    def _compute_envelope_gains(self) -> Tensor:
        """Return the envelope at the latent's resolution, as gains with a mean of 1."""
        log_gains = MAX_ENVELOPE_LOG_GAIN * self.envelope.tanh()
        gains = resize_planes(log_gains, self.model.header.latent[1:], "bilinear").exp()
        return gains / gains.mean()

    def _sample_batch(self, first_image_index: int, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return random crops, and random signs to embed in them."""
        header = self.model.header
        device = self.envelope.device
        covers = sample_random_crops(self._images, first_image_index, batch_size, header.side)
        return covers.to(device), draw_random_signs(batch_size, header.bits, device)


def find_min_gain(mark_margins: Tensor, cover_llrs: Tensor) -> float:
    """Return the smallest gain that reaches TARGET_BIT_ERROR_RATE, or nearly the lowest possible rate.

    The arguments are the contributions of the mark and of the cover to each bit's margin: (images, bits).
    Errors are too rare to count, so the margins of each image are modeled as normally distributed. The worst
    images are ignored, or they alone would set the gain; for those, embedding strengthens the weak bits.
    """
    gains = 10 ** (torch.linspace(-MAX_GAIN_DB, MAX_GAIN_DB, GAIN_CANDIDATE_COUNT) / 20)
    variances = mark_margins.var(1, correction=0) + cover_llrs.square().mean(1) / gains[:, None] ** 2
    sorted_error_rates = torch.special.ndtr(-mark_margins.mean(1) / variances.sqrt()).sort().values
    image_count = round(CALIBRATION_IMAGE_FRACTION * len(mark_margins))
    error_rates = sorted_error_rates[:, :image_count].mean(1)
    max_error_rate = max(TARGET_BIT_ERROR_RATE, 1.5 * error_rates.min().item())
    return gains[error_rates <= max_error_rate][0].item()


def quantize_to_8_bits(images: Tensor) -> Tensor:
    """Round and clamp `images`, from 0 to 1, as saving them with 8 bits per sample would."""
    return (255 * images).round().clamp(0, 255) / 255
