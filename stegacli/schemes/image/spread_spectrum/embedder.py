"""Embedding. Trial crops and distortions determine the lowest strength that the cover needs."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np
from scipy import ndimage

from stegacli.coding import convolutional
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.media import distortions
from stegacli.media.image.image_io import Pixels
from stegacli.media.image.resampling import downsample_plane
from stegacli.media.image.tagged_image import Region, TaggedImage
from stegacli.metrics import convert_psnr_to_mse
from stegacli.perceptual.perturbation import PerceptualContext, PerturbationSolver, apply_perturbation
from stegacli.schemes.image.spread_spectrum import extractor
from stegacli.schemes.image.spread_spectrum.canvas import BLOCK_SIDE, MAX_FREQUENCY, PILOT_COUNT, KeyedCanvas
from stegacli.schemes.image.spread_spectrum.pages import is_text_page, suppress_ink
from stegacli.schemes.image.spread_spectrum.whitening import whiten_luma

# The start and the stop along y and along x, as fractions of the height and the width.
CropBounds = tuple[tuple[float, float], ...]

# Much weaker masking than for --survive jpeg, because a crop may keep any part of the image.
MASKING_EXPONENT = 0.5
# An area counts as smooth or textured by the standard deviation of its luma in a window of this side.
TEXTURE_WINDOW_SIDE = 15
SMOOTH_STD = 1.8
TEXTURED_STD = 2.8
SMOOTH_AREA_WEIGHT = 0.22
# The lowest weight that one tuning round gives to an area.
MIN_ROUND_WEIGHT = 0.6
# Weights that vary slowly over the image are computed on a grid of this side.
GRID_SIDE = 48
MAX_PAPER_CHANGE = 10  # in levels
# The fraction of the host's interference that is compensated. A crop contains only part of it.
HOST_REJECTION_FRACTION = 0.7

# An SNR is the mean of the despread bits or of the pilots, in standard deviations of their noise. The worst
# trial is tuned to the targets, and a saved candidate must reach MIN_SNR.
TARGET_BIT_SNR = 1.95
TARGET_PILOT_SNR = 1.9
MIN_SNR = 1.6
INITIAL_PSNR_DB = 45
MIN_PSNR_DB = 34
MAX_PSNR_DB = 48
# The pilots may exceed the amplitude limit by this factor. They are few, so it adds little power.
MAX_PILOT_GAIN = 1.4
TUNING_ROUND_COUNT = 4
REWEIGHTING_ROUND_COUNT = 2
MAX_CANDIDATE_COUNT = 4
MIN_AMPLITUDE_GROWTH = 1.05

_FULL_RANGE = (0, 1)
# Each crop keeps half of the area: the four sides, the four corners and the center.
TRIAL_CROPS: tuple[CropBounds, ...] = (
    ((0, 0.5), _FULL_RANGE),
    ((0.5, 1), _FULL_RANGE),
    (_FULL_RANGE, (0, 0.5)),
    (_FULL_RANGE, (0.5, 1)),
    *product(((0, 0.707), (0.293, 1)), repeat=2),
    ((0.146, 0.854), (0.146, 0.854)),
)


def encode_signs(ciphertext: bytes) -> FloatArray:
    """Return the convolutionally coded bits of `ciphertext`, as 1 for 0 and −1 for 1."""
    coded_bits = convolutional.encode_bits(np.unpackbits(np.frombuffer(ciphertext, np.uint8)))
    return 1 - 2 * coded_bits.astype(np.float32)


class SpreadSpectrumProjection:
    """A `LumaProjection` onto one carrier per coded bit and then one per pilot, each of about unit norm."""

    def __init__(self, canvas: KeyedCanvas, luma: FloatArray, bit_count: int) -> None:
        self._canvas = canvas
        self._bit_count = bit_count
        self._polarities = canvas.compute_polarities(luma)
        self._bit_indexes = canvas.get_bit_indexes(self._polarities.shape, bit_count)
        chip_energy = self._bit_indexes.shape[2] * float(np.square(self._polarities).sum())
        squared_gains = np.repeat([bit_count / chip_energy, 2 / luma.size], [bit_count, PILOT_COUNT])
        self._gains = squared_gains.astype(np.float32) ** 0.5
        self.scale = luma.size**0.5

    def project_luma(self, luma: FloatArray) -> FloatArray:
        chips = self._canvas.extract_chips(luma, self._polarities)
        bit_values = self._canvas.despread_chips(chips, self._bit_count)
        return self._gains * np.concatenate([bit_values, self._canvas.measure_pilots(luma).real])

    def backproject_values(self, values: FloatArray, size: tuple[int, int]) -> FloatArray:
        shape = size[::-1]
        bit_values, pilot_values = np.split(self._gains * values, [self._bit_count])
        chip_plane = self._canvas.synthesize_chips(bit_values[self._bit_indexes], self._polarities, shape)
        return chip_plane + self._canvas.synthesize_pilots(pilot_values, shape)


@dataclass(frozen=True)
class CarrierAmplitudes:
    """The displacement along each bit's carrier and along each pilot, in levels."""

    bits: float
    pilots: float


class SpreadSpectrumEmbedder:
    """A `RobustEmbedder` that embeds the whole ciphertext in each tile of the cover."""

    warning = ""

    def __init__(
        self, cover: TaggedImage, ciphertext: bytes, secret: bytes, context: PerceptualContext
    ) -> None:
        self._cover = cover
        self._regions: list[Region] = []
        self._tile_embedders: list[_TileEmbedder] = []
        for region in extractor.split_into_tiles(cover.size):
            tile = cover.crop_region(region)
            # The last tile may be too short for the ciphertext.
            if extractor.compute_ciphertext_capacity(tile.size) >= len(ciphertext):
                self._regions.append(region)
                self._tile_embedders.append(_TileEmbedder(tile, ciphertext, secret, context))

    def generate_candidates(self) -> Iterator[TaggedImage]:
        generators = [embedder.generate_candidates() for embedder in self._tile_embedders]
        for marked_tiles in zip(*generators, strict=True):
            yield self._cover.replace_regions(zip(self._regions, marked_tiles, strict=True))

    def check_robustness(self, marked: TaggedImage) -> bool:
        return all(
            embedder.check_robustness(marked.crop_region(region))
            for region, embedder in zip(self._regions, self._tile_embedders, strict=True)
        )


class _TileEmbedder:
    """Embeds in one tile. The perturbation is solved and measured at the tile's working size."""

    def __init__(
        self, tile: TaggedImage, ciphertext: bytes, secret: bytes, context: PerceptualContext
    ) -> None:
        self._tile = tile
        self._working_tile = tile.resize(extractor.get_working_size(tile.size))
        self._canvas = KeyedCanvas(secret)
        self._signs = encode_signs(ciphertext)
        projection = SpreadSpectrumProjection(self._canvas, self._working_tile.get_luma(), len(self._signs))
        self._solver = PerturbationSolver(self._working_tile, projection, context, MASKING_EXPONENT)
        self._is_on_paper = False
        # The result of `_correlate_bits` for the unmarked tile, and its increase per unit of amplitude.
        self._host_correlations = np.zeros_like(self._signs)
        self._detector_gain = 1.0

    def generate_candidates(self) -> Iterator[TaggedImage]:
        initial_amplitude = self._convert_psnr_to_amplitude(INITIAL_PSNR_DB)
        amplitudes = CarrierAmplitudes(initial_amplitude, initial_amplitude)
        self._calibrate_detector(amplitudes)
        for round_index in range(TUNING_ROUND_COUNT):
            snrs = self._measure_snrs(self._add_mark(self._working_tile, amplitudes), self._is_on_paper)
            amplitudes = self._adjust_amplitudes(snrs, amplitudes)
            if round_index < REWEIGHTING_ROUND_COUNT:
                self._solver.apply_weights(self._compute_crop_weights(snrs))
        for _ in range(MAX_CANDIDATE_COUNT):
            marked = self._add_mark(self._tile, amplitudes)
            yield marked
            required = self._adjust_amplitudes(self._measure_snrs(marked, self._is_on_paper), amplitudes)
            amplitudes = CarrierAmplitudes(
                bits=max(required.bits, MIN_AMPLITUDE_GROWTH * amplitudes.bits),
                pilots=max(required.pilots, amplitudes.pilots),
            )

    def check_robustness(self, marked: TaggedImage) -> bool:
        return bool(self._measure_snrs(marked, self._is_on_paper).min() >= MIN_SNR)

    def _calibrate_detector(self, amplitudes: CarrierAmplitudes) -> None:
        """From a trial at `amplitudes`, decide whether to mark the paper, and measure the detector gain."""
        luma = self._working_tile.get_luma()
        trial = self._add_mark(self._working_tile, amplitudes)
        if is_text_page(luma):
            full_image_score = self._measure_snrs(trial, is_on_paper=False).min(1).prod()
            paper_score = self._measure_snrs(trial, is_on_paper=True).min(1).prod()
            if paper_score > full_image_score:
                self._solver.restrict_to_grey(MAX_PAPER_CHANGE)
                self._is_on_paper = True
        self._solver.apply_weights(_compute_texture_weights(luma))
        self._host_correlations = self._correlate_bits(self._working_tile)
        mean_increase = float((self._correlate_bits(trial) - self._host_correlations).mean())
        self._detector_gain = max(mean_increase / amplitudes.bits, 1e-9)

    def _add_mark(self, image: TaggedImage, amplitudes: CarrierAmplitudes) -> TaggedImage:
        # A bit needs less amplitude where the host correlates with it, and more where the host opposes it.
        host_amplitudes = HOST_REJECTION_FRACTION * self._host_correlations / self._detector_gain
        bit_displacements = (amplitudes.bits - host_amplitudes).clip(0) * self._signs
        pilot_displacements = np.full(PILOT_COUNT, amplitudes.pilots)
        displacements = np.concatenate([bit_displacements, pilot_displacements], dtype=np.float32)
        return apply_perturbation(image, self._solver.solve_perturbation(displacements))

    def _compute_crop_weights(self, snrs: FloatArray) -> FloatArray:
        """Return pixel weights that are highest where the crops with the lowest `snrs` overlap."""
        crop_snrs = snrs[:, : len(TRIAL_CROPS)].clip(0.01)
        crop_weights = (crop_snrs.min(1, keepdims=True) / crop_snrs).max(0)
        masks = np.array([_create_crop_mask(crop, (GRID_SIDE, GRID_SIDE)) for crop in TRIAL_CROPS])
        # Each cell takes the fourth-power mean over the crops that contain it.
        cell_weights = (np.tensordot(crop_weights**4, masks, 1) / masks.sum(0)) ** 0.25
        cell_weights = np.maximum(cell_weights / cell_weights.max(), MIN_ROUND_WEIGHT)
        smoothed_weights = ndimage.gaussian_filter(cell_weights, GRID_SIDE / 12)
        return np.asarray(cv2.resize(smoothed_weights, self._working_tile.size), np.float32)

    def _convert_psnr_to_amplitude(self, psnr_db: float) -> float:
        total_energy = convert_psnr_to_mse(psnr_db) * math.prod(self._working_tile.size)
        return math.sqrt(total_energy / (len(self._signs) + PILOT_COUNT))

    def _adjust_amplitudes(self, snrs: FloatArray, amplitudes: CarrierAmplitudes) -> CarrierAmplitudes:
        """Return `amplitudes` scaled so that the lowest of their `snrs` approach the targets."""
        min_bit_snr, min_pilot_snr = snrs.min(1)
        bit_factor = np.clip(TARGET_BIT_SNR / max(min_bit_snr, 0.01), 0.5, 2)
        pilot_factor = np.clip(TARGET_PILOT_SNR / max(min_pilot_snr, 0.01), 0.5, 2)
        min_amplitude = self._convert_psnr_to_amplitude(MAX_PSNR_DB)
        max_amplitude = self._convert_psnr_to_amplitude(MIN_PSNR_DB)
        return CarrierAmplitudes(
            bits=float(np.clip(amplitudes.bits * bit_factor, min_amplitude, max_amplitude)),
            pilots=float(min(amplitudes.pilots * pilot_factor, MAX_PILOT_GAIN * max_amplitude)),
        )

    def _correlate_bits(self, image: TaggedImage) -> FloatArray:
        """Return the despread value of each coded bit in `image`, positive where its sign is correct."""
        luma = image.get_luma()
        plane = suppress_ink(luma) if self._is_on_paper else luma
        chips = extractor.extract_whitened_chips(plane, luma, self._canvas)
        return self._signs * self._canvas.despread_chips(chips, len(self._signs))

    def _measure_snrs(self, marked: TaggedImage, is_on_paper: bool) -> FloatArray:
        """Return the SNRs of `marked` after JPEG compression at quality 75.

        The rows are the bits and the pilots. The columns are TRIAL_CROPS and then a downscaled copy.
        """
        working_image = marked.resize(self._working_tile.size)
        compressed = distortions.compress_jpeg(working_image, 75)
        downscaled = distortions.compress_jpeg(distortions.scale_image(working_image, 0.6), 75)
        restored = downscaled.resize(working_image.size, "bicubic")
        snr_pairs = [
            *self._measure_crop_snrs(compressed.get_luma(), TRIAL_CROPS, is_on_paper, working_image.alpha),
            *self._measure_crop_snrs(restored.get_luma(), [(_FULL_RANGE, _FULL_RANGE)], is_on_paper),
        ]
        return np.array(snr_pairs, np.float32).T

    def _measure_crop_snrs(
        self, luma: FloatArray, crops: Iterable[CropBounds], is_on_paper: bool, alpha: Pixels | None = None
    ) -> Iterator[tuple[float, float]]:
        """Yield the SNR of the bits and of the pilots in each of the `crops` of `luma`."""
        plane = whiten_luma(suppress_ink(luma) if is_on_paper else luma, MAX_FREQUENCY)
        chips = self._canvas.extract_chips(plane, self._canvas.compute_polarities(luma))
        for crop in crops:
            mask = _create_crop_mask(crop, luma.shape)
            # A mostly transparent crop cannot hold a mark, so it must not constrain the strength.
            if alpha is not None and alpha[mask > 0].mean() < 128:
                yield np.inf, np.inf
                continue
            block_coverage = downsample_plane(mask, BLOCK_SIDE)[..., None]
            cropped_chips = chips * block_coverage**0.5 * (block_coverage > 0.4)
            soft_bits = self._signs * self._canvas.despread_chips(cropped_chips, len(self._signs))
            pilots = self._canvas.measure_pilots(plane * mask)
            bit_snr = soft_bits.mean() / (soft_bits.std() + 1e-9)
            pilot_snr = pilots.real.mean() / (pilots.imag.std() + 1e-9)
            yield bit_snr, pilot_snr


def _compute_texture_weights(luma: FloatArray) -> FloatArray:
    """Return pixel weights that are low in smooth areas.

    The interior of a large smooth area keeps its weight, because a crop may contain nothing else.
    """
    means = ndimage.uniform_filter(luma, TEXTURE_WINDOW_SIDE)
    mean_squares = ndimage.uniform_filter(luma * luma, TEXTURE_WINDOW_SIDE)
    stds = np.sqrt((mean_squares - means * means).clip(0))
    texture = ((stds - SMOOTH_STD) / (TEXTURED_STD - SMOOTH_STD)).clip(0, 1)
    coarse_texture = cv2.resize(texture, (GRID_SIDE, GRID_SIDE), interpolation=cv2.INTER_AREA)
    smooth_fractions = 1 - ndimage.gaussian_filter(coarse_texture, GRID_SIDE / 6)
    min_weights = np.interp(smooth_fractions, (0.55, 0.9), (SMOOTH_AREA_WEIGHT, 1))
    return np.maximum(texture, cv2.resize(min_weights, luma.shape[::-1]), dtype=np.float32)


def _create_crop_mask(crop: CropBounds, shape: tuple[int, ...]) -> FloatArray:
    (top, bottom), (left, right) = crop
    height, width = shape
    mask = np.zeros(shape, np.float32)
    mask[round(top * height) : round(bottom * height), round(left * width) : round(right * width)] = 1
    return mask
