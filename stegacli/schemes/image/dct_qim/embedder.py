"""Embedding and erasure. Trial distortions determine the lowest strength that the cover needs."""

import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stegacli.coding import lattice
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.media.distortions import adjust_brightness, compress_jpeg, scale_image
from stegacli.media.image.tagged_image import TaggedImage, create_tagged_image
from stegacli.metrics import psnr
from stegacli.perceptual.perturbation import PerceptualContext, PerturbationSolver, apply_perturbation
from stegacli.schemes.image.dct_qim import band_allocation
from stegacli.schemes.image.dct_qim.band import BandProjection, compute_spectrum
from stegacli.schemes.image.dct_qim.extractor import DctQimExtractor, DctQimMark, get_band_projection

REDUCED_MARGIN_WARNING = (
    "is too near its capacity for the whole margin, so a chain of edits may erase the payload"
)
# Limits of the quantization step.
MIN_STEP = 12.0
MAX_STEP = 130.0
# A pixel counts as clipped if its luma is more than this many levels from mid-grey.
CLIPPING_THRESHOLD = 123
# The solver's iteration count for a trial whose result is only measured.
TUNING_ITERATION_COUNT = 4
# The distortions displace the values partly alike. That common part is known to the embedder, so
# compensating for it costs no power (Costa, 1983). Each tuning round adds this fraction of its mean error.
PRECOMPENSATION_FRACTIONS = 0.5, 0.3, 0.0

MAX_CANDIDATE_COUNT = 14
MIN_STEP_GROWTH = 1.02
# Limits on the amplitude that a saved candidate requires, relative to its own. Above the first, it has lost
# its margin. Above the second, a higher-quality output format is tried before a higher strength.
STRENGTH_TOLERANCE = 1.05
MAX_STRENGTH_INCREASE = 1.4
# With no margin, the first candidate is weaker by this factor than the strength that nearly always decodes.
ZERO_MARGIN_ERROR_FACTOR = 1.07
# Extra robustness is free while it is invisible: a mark above this PSNR is strengthened halfway to it.
IMPERCEPTIBLE_PSNR_DB = 52
# The margin never lowers the PSNR below this.
MIN_MARGIN_PSNR_DB = 38


@dataclass(frozen=True)
class DctQimStrength:
    """The parameters of distortion-compensated QIM."""

    step: float = 28
    compensation: float = 1  # the displacement, as a fraction of the distance to the lattice point

    @property
    def amplitude(self) -> float:
        return self.step * self.compensation


class DctQimEmbedder:
    """A `RobustEmbedder`.

    With a non-zero `margin_db`, it also tries chains of distortions, and embeds `margin_db` above the
    strength that they require.
    """

    def __init__(
        self,
        cover: TaggedImage,
        ciphertext: bytes,
        secret: bytes,
        context: PerceptualContext,
        margin_db: float,
    ) -> None:
        self.warning = ""
        self._cover = cover
        self._secret = secret
        self._margin_db = margin_db
        self._transmitted_cover = _resize_as_transmitted(cover)
        is_clipped = np.abs(self._transmitted_cover.get_luma() - 127.5) > CLIPPING_THRESHOLD
        self._allocation = band_allocation.allocate_band(
            cover.size, ciphertext, bool(margin_db), float(is_clipped.mean())
        )
        self._projection = get_band_projection(secret, self._allocation.band)
        self._solver = _create_solver(self._transmitted_cover, self._projection, context)
        self._host_values = self._projection.project_luma(cover.get_luma())[: len(self._allocation.bits)]
        # The latest candidate's strength, and the strength that each saved copy of it requires.
        self._strength = DctQimStrength()
        self._required_strengths: list[DctQimStrength] = []

    def generate_candidates(self) -> Iterator[TaggedImage]:
        self._strength = self._tune_strength()
        for candidate_index in range(MAX_CANDIDATE_COUNT):
            self._required_strengths = []
            displacements = self._compute_displacements(self._strength)
            yield apply_perturbation(self._cover, self._solver.solve_with_autoencoder(displacements))
            self._strength = self._choose_next_strength(candidate_index)

    def check_robustness(self, marked: TaggedImage) -> bool:
        """Return whether `marked` decodes after the promised distortions, and saving has kept its margin."""
        transmitted = _resize_as_transmitted(marked)
        copies = self._apply_promised_distortions(transmitted)
        required_strength, _ = self._estimate_strength(copies, self._strength)
        self._required_strengths.append(required_strength)
        is_too_weak = required_strength.amplitude > STRENGTH_TOLERANCE * self._strength.amplitude
        if self._margin_db and not self.warning and is_too_weak:
            return False
        copies.append(adjust_brightness(transmitted, 0.9))
        return all(DctQimExtractor(copy).extract_from_band(self._projection, self._secret) for copy in copies)

    def _tune_strength(self) -> DctQimStrength:
        """Return the first candidate's strength, and add the predictable errors to the host values."""
        strength = DctQimStrength()
        for fraction in PRECOMPENSATION_FRACTIONS:
            displacements = self._compute_displacements(strength)
            if fraction:
                perturbation = self._solver.solve_perturbation(
                    displacements, iteration_count=TUNING_ITERATION_COUNT
                )
            else:
                perturbation = self._solver.solve_with_autoencoder(displacements)
            strength, errors = self._estimate_strength(
                self._apply_promised_distortions(apply_perturbation(self._transmitted_cover, perturbation)),
                strength,
            )
            self._host_values = self._host_values + fraction * np.average(errors, 0, errors.var(1) + 1e-9)
        return strength

    def _choose_next_strength(self, candidate_index: int) -> DctQimStrength:
        """Return the strength to try after the candidate at `candidate_index` has failed."""
        max_amplitude = MAX_STRENGTH_INCREASE * self._strength.amplitude
        acceptable = [strength for strength in self._required_strengths if strength.amplitude < max_amplitude]
        if acceptable:
            required_strength = acceptable[0]
        elif candidate_index == 0:
            # The output format requires much more strength. The caller tries higher-quality formats next.
            return self._strength
        else:
            required_strength = self._required_strengths[-1]
        min_step = MIN_STEP_GROWTH ** max(1, candidate_index - 2) * self._strength.step
        step = min(max(required_strength.step, min_step), MAX_STEP)
        return DctQimStrength(step, required_strength.compensation)

    def _apply_promised_distortions(self, image: TaggedImage) -> list[TaggedImage]:
        """Return `image`, followed by its copies under the distortions that the mark must survive."""
        if max(self._cover.size) >= band_allocation.LARGE_IMAGE_SIDE:
            return [image, compress_jpeg(compress_jpeg(image, 70), 70), scale_image(image, 0.95)]
        return [image, compress_jpeg(image, 50), scale_image(image, 0.55)]

    def _estimate_strength(
        self, promised_copies: list[TaggedImage], trial_strength: DctQimStrength
    ) -> tuple[DctQimStrength, FloatArray]:
        """Return the strength to embed with, and the errors of the values with shape (copies, values).

        `promised_copies` is the result of `_apply_promised_distortions` for a trial at `trial_strength`.
        """
        max_rms_error = self._allocation.max_rms_error
        if not self._margin_db:
            gains, errors = self._measure_channels(promised_copies, trial_strength)
            max_rms_error *= ZERO_MARGIN_ERROR_FACTOR
            return _solve_min_strength(gains, errors.std(1), trial_strength, max_rms_error), errors

        trial_image = promised_copies[0]
        gains, errors = self._measure_channels(
            promised_copies + _apply_distortion_chains(trial_image), trial_strength
        )
        noise_stds = errors.std(1)
        promised_count = len(promised_copies)
        min_strength = _solve_min_strength(
            gains[:promised_count], noise_stds[:promised_count], trial_strength, max_rms_error
        )
        margin_strength = _solve_min_strength(
            gains, noise_stds * 10 ** (self._margin_db / 20), trial_strength, max_rms_error
        )
        trial_psnr_db = psnr(trial_image.color, self._transmitted_cover.color)
        imperceptible_amplitude, max_amplitude = (
            trial_strength.amplitude * 10 ** ((trial_psnr_db - psnr_db) / 20)
            for psnr_db in (IMPERCEPTIBLE_PSNR_DB, MIN_MARGIN_PSNR_DB)
        )
        is_margin_reduced = (
            margin_strength.amplitude > max(max_amplitude, min_strength.amplitude)
            or margin_strength.step >= MAX_STEP
        )
        self.warning = REDUCED_MARGIN_WARNING if is_margin_reduced else ""
        if margin_strength.amplitude > max_amplitude:
            step = max(min_strength.step, max_amplitude / min_strength.compensation)
            return DctQimStrength(min(step, MAX_STEP), min_strength.compensation), errors
        free_gain = float(np.clip(imperceptible_amplitude / margin_strength.amplitude, 1, 4))
        step = margin_strength.step * free_gain**0.5
        return DctQimStrength(min(step, MAX_STEP), margin_strength.compensation), errors

    def _compute_displacements(self, strength: DctQimStrength) -> FloatArray:
        """Return the change to each host value that embeds the bits at `strength`."""
        lattice_points = self._projection.lattice.quantize_to_bits(
            self._host_values / strength.step, self._allocation.bits
        )
        distances = lattice_points * strength.step - self._host_values
        return (strength.compensation * distances).astype(np.float32)

    def _measure_channels(
        self, copies: list[TaggedImage], strength: DctQimStrength
    ) -> tuple[FloatArray, FloatArray]:
        """Return each copy's gain and residual errors.

        The gain is the fraction of the distance to the lattice points that the copy's values have moved.
        """
        distances = self._compute_displacements(DctQimStrength(strength.step))
        spectra = [compute_spectrum(copy.get_luma(), self._allocation.band.extent) for copy in copies]
        received_values = np.stack(
            [
                lattice.fit_linear_combination(basis, self._host_values + distances)[: len(distances)]
                for basis in self._projection.project_filtered(spectra)
            ]
        )
        displacements = received_values - self._host_values
        gains = np.maximum(displacements @ distances / (distances @ distances), 0.02)
        return gains, displacements - np.outer(gains, distances)


def erase_qim_mark(image: TaggedImage, mark: DctQimMark, context: PerceptualContext) -> TaggedImage:
    """Return `image` with the values of `mark` quantized to random bits."""
    correction = mark.correction
    projection = mark.projection
    y_sign, x_sign = correction.flip_signs
    marked_region = image.crop_region(correction.region)
    pixels = create_tagged_image(marked_region.composite_on_white()).color
    if correction.is_transposed:
        pixels = pixels.swapaxes(0, 1)
    corrected_image = TaggedImage(np.ascontiguousarray(pixels[::y_sign, ::x_sign]))

    values = projection.project_luma(corrected_image.get_luma())
    step = (values @ mark.positions) / (mark.positions @ mark.positions)
    random_bytes = np.frombuffer(secrets.token_bytes(mark.value_count), np.uint8)
    random_bits = np.unpackbits(random_bytes, count=mark.value_count)
    lattice_points = projection.lattice.quantize_to_bits(mark.positions, random_bits)
    displacements = step * (lattice_points - mark.positions[: len(lattice_points)])
    perturbation = _create_solver(
        _resize_as_transmitted(corrected_image), projection, context
    ).solve_perturbation(displacements)

    perturbation = perturbation.flip([axis for axis, sign in ((2, y_sign), (3, x_sign)) if sign < 0])
    if correction.is_transposed:
        perturbation = perturbation.mT
    return image.replace_regions([(correction.region, apply_perturbation(marked_region, perturbation))])


def _solve_min_strength(
    gains: FloatArray, noise_stds: FloatArray, trial_strength: DctQimStrength, max_rms_error: float
) -> DctQimStrength:
    """Return the strength of least amplitude that keeps every channel's error within `max_rms_error`.

    Moving only part of the way to the lattice saves more power than its self-noise costs (Costa's scaling),
    so a range of factors on the trial's compensation is tried.
    """
    factors = np.geomspace(0.5, 2, 60)
    # (factors, channels): the error variance that remains for noise, after the uniform self-noise.
    noise_budgets = max_rms_error**2 - (1 - np.outer(factors, gains)) ** 2 / 12
    if noise_budgets.min(1).max() < 0.1 * max_rms_error**2:
        # JPEG quantizes a weak mark on a flat cover to zero. Only a larger step survives.
        compensation = trial_strength.compensation * float(np.clip(1.2 / max(gains), 0.5, 2))
        return DctQimStrength(min(1.4 * trial_strength.step, MAX_STEP), compensation)
    steps = (noise_stds / np.sqrt(np.maximum(noise_budgets, 1e-12))).max(1)
    best_index = (np.maximum(steps, MIN_STEP) * factors).argmin()
    step = float(np.clip(steps[best_index], MIN_STEP, MAX_STEP))
    return DctQimStrength(step, float(trial_strength.compensation * factors[best_index]))


def _apply_distortion_chains(image: TaggedImage) -> list[TaggedImage]:
    """Return the copies of `image` against which the margin is measured."""
    return [
        compress_jpeg(compress_jpeg(image, 70), 55),
        compress_jpeg(scale_image(image, 0.6), 72),
        compress_jpeg(image, 42),
    ]


def _create_solver(
    image: TaggedImage, projection: BandProjection, context: PerceptualContext
) -> PerturbationSolver:
    """Return a solver for `image` at the lowest resolution that represents the band of `projection`."""
    scale = min(1, projection.band.get_cutoff(image.size) / band_allocation.DEFAULT_BAND_CUTOFF)
    width, height = (min(math.ceil(side * scale), band_allocation.MESSENGER_MAX_SIDE) for side in image.size)
    return PerturbationSolver(image.resize((width, height)), projection, context)


def _resize_as_transmitted(image: TaggedImage) -> TaggedImage:
    return image.resize(band_allocation.get_transmitted_size(image.size))
