"""Blind extraction of both format versions, under unknown flips, borders, gain, blur and gamma."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from stegacli.coding import lattice
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.crypto.aead import AeadCipher
from stegacli.media.image.image_io import Size
from stegacli.media.image.tagged_image import FULL_REGION, Region, TaggedImage
from stegacli.schemes.image.dct_qim import ldpc_framing
from stegacli.schemes.image.dct_qim.band import (
    BAND_RADII,
    BandProjection,
    FrequencyBand,
    compute_spectrum,
    list_log_aspects,
)
from stegacli.schemes.image.dct_qim.geometry import (
    ALL_FLIP_SIGNS,
    GeometricCorrection,
    find_interior_regions,
    flip_spectrum,
)
from stegacli.schemes.image.dct_qim.screening import screen_hypotheses
from stegacli.schemes.image.marks import Mark

CODEC_NAME = "jpeg"
CIPHER = AeadCipher("jpeg level 1")
# The embedder's range of quantization steps, widened for a change of brightness.
SEARCHED_STEP_RANGE = 9.0, 150.0
# Bands above this radius are slow to search, and hold only long payloads, whose evidence is strong.
WIDE_BAND_RADIUS = 220
# The threshold for wide bands and for transformed copies. With so many hypotheses to test, decoding weaker
# candidates would dominate the search time.
STRICT_MIN_LLR = 11.0
# A transformed copy is not searched above these cutoffs, which imply that it was also downscaled: by half,
# or by a third for a wide band.
MAX_TRANSFORMED_CUTOFF = 0.8
MAX_TRANSFORMED_WIDE_CUTOFF = 0.6
# The changes of the gamma exponent that the search tries.
GAMMA_CORRECTIONS = 0.05, -0.05, 0.1, -0.1, 0.15, -0.15, 0.2, -0.2, 0.26


class CorrectedSpectrum(NamedTuple):
    """The low DCT frequencies of the searched image after a geometric correction."""

    correction: GeometricCorrection
    size: Size  # of the corrected image
    coefficients: FloatArray


class _Hypothesis(NamedTuple):
    """A way to undo the distortion of the searched image, with the first values that result in one band."""

    spectrum: CorrectedSpectrum
    prefixes: FloatArray  # (2, values): unfiltered and sharpened
    gamma_correction: float = 0.0


@dataclass(frozen=True)
class DctQimMark(Mark):
    """A mark, with the geometry and the band in which it was found."""

    correction: GeometricCorrection
    projection: BandProjection
    positions: FloatArray  # of the band's values, in quantization steps
    value_count: int  # how many of the leading `positions` hold the mark


class DctQimExtractor:
    """Searches one image. Its spectra are computed once and shared by all searches."""

    def __init__(self, image: TaggedImage) -> None:
        self._image = image
        self._upright_prefixes: dict[tuple[bytes, FrequencyBand], FloatArray] = {}

    @cached_property
    def upright_spectrum(self) -> CorrectedSpectrum:
        return _compute_region_spectrum(self._image.get_luma(), FULL_REGION)

    @cached_property
    def gamma_derivative(self) -> FloatArray:
        """The derivative of the upright spectrum with respect to gamma: the spectrum of x log x."""
        return _compute_region_spectrum(self._image.compute_log_weighted_luma(), FULL_REGION).coefficients

    def search_upright(self, secrets: Iterable[bytes]) -> DctQimMark | None:
        """Return the first mark that needs no geometric or gamma correction, or None."""
        bands = _list_searchable_bands(self.upright_spectrum.size)
        for projection, secret in _iterate_projections(bands, secrets):
            if mark := self.extract_from_band(projection, secret):
                return mark
        return None

    def extract_from_band(self, projection: BandProjection, secret: bytes) -> DctQimMark | None:
        """Return the upright mark in the band of `projection`, or None."""
        hypothesis = _Hypothesis(self.upright_spectrum, self._get_upright_prefixes(projection, secret))
        return self._test_hypothesis(projection, secret, hypothesis, lattice.MIN_LATTICE_LLR)

    def search_transformed(self, secrets: Iterable[bytes]) -> DctQimMark | None:
        """Return the first mark in a flipped, rotated, bordered or gamma-adjusted image, or None."""
        spectra_by_band = defaultdict(list)
        for spectrum in self._transformed_spectra:
            for band in _list_searchable_bands(spectrum.size):
                max_cutoff = MAX_TRANSFORMED_WIDE_CUTOFF if _is_wide_band(band) else MAX_TRANSFORMED_CUTOFF
                if band.get_cutoff(spectrum.size) <= max_cutoff:
                    spectra_by_band[band].append(spectrum)
        for projection, secret in _iterate_projections(spectra_by_band, secrets):
            hypotheses = self._list_hypotheses(projection, secret, spectra_by_band[projection.band])
            prefixes = np.stack([hypothesis.prefixes for hypothesis in hypotheses])
            is_plausible = screen_hypotheses(
                projection.lattice, prefixes, SEARCHED_STEP_RANGE, STRICT_MIN_LLR
            )
            for hypothesis in compress(hypotheses, is_plausible):
                if mark := self._test_hypothesis(projection, secret, hypothesis, STRICT_MIN_LLR):
                    return mark
        return None

    @cached_property
    def _transformed_spectra(self) -> list[CorrectedSpectrum]:
        """Every orientation of the whole image and of its likeliest interior, then the other interiors.

        The upright spectrum is left out.
        """
        luma = self._image.get_luma()
        interiors = [_compute_region_spectrum(luma, region) for region in find_interior_regions(luma)]
        spectra = _list_orientations(self.upright_spectrum)[1:]
        if interiors:
            spectra += _list_orientations(interiors[0])
        return spectra + interiors[1:]

    def _get_upright_prefixes(self, projection: BandProjection, secret: bytes) -> FloatArray:
        cache_key = secret, projection.band
        if cache_key not in self._upright_prefixes:
            self._upright_prefixes[cache_key] = projection.project_prefixes(
                [self.upright_spectrum.coefficients]
            )[0]
        return self._upright_prefixes[cache_key]

    def _list_hypotheses(
        self, projection: BandProjection, secret: bytes, spectra: list[CorrectedSpectrum]
    ) -> list[_Hypothesis]:
        """Return a hypothesis for each of `spectra`, and for each gamma correction of the upright image."""
        batch = [spectrum.coefficients for spectrum in spectra]
        is_upright_band = projection.band in _list_searchable_bands(self.upright_spectrum.size)
        if is_upright_band:
            batch.append(self.gamma_derivative)
        batch_prefixes = projection.project_prefixes(batch)
        hypotheses = [
            _Hypothesis(spectrum, prefixes)
            for spectrum, prefixes in zip(spectra, batch_prefixes, strict=False)
        ]
        if is_upright_band:
            upright_prefixes = self._get_upright_prefixes(projection, secret)
            derivative_prefixes = batch_prefixes[-1]
            for gamma_correction in GAMMA_CORRECTIONS:
                prefixes = upright_prefixes + np.float32(gamma_correction) * derivative_prefixes
                hypotheses.append(_Hypothesis(self.upright_spectrum, prefixes, gamma_correction))
        return hypotheses

    def _test_hypothesis(
        self, projection: BandProjection, secret: bytes, hypothesis: _Hypothesis, min_llr: float
    ) -> DctQimMark | None:
        """Estimate gain and blur from the prefixes of `hypothesis`, and decode the likely candidates."""
        prefixes = hypothesis.prefixes
        if _is_wide_band(projection.band):
            min_llr = STRICT_MIN_LLR
        gain_candidates = projection.lattice.search_gain_candidates(
            prefixes[0], prefixes[1], SEARCHED_STEP_RANGE
        )
        convolutional_gains = projection.lattice.select_gain_candidates(prefixes, gain_candidates, min_llr)
        ldpc_candidates = ldpc_framing.find_candidates(
            projection.lattice, prefixes, gain_candidates, projection.band.coefficient_count
        )
        if not ldpc_candidates and len(convolutional_gains) == 0:
            return None

        correction = hypothesis.spectrum.correction
        basis, corrected_values = self._project_all_values(projection, hypothesis)
        for gains, frame_format in ldpc_candidates:
            frame = ldpc_framing.decode_frame(
                projection.lattice, basis, gains @ corrected_values, frame_format
            )
            if frame is None:
                continue
            ciphertext, positions = frame
            if packed := CIPHER.decrypt(secret, ciphertext):
                return DctQimMark(
                    CODEC_NAME, secret, packed, correction, projection, positions, frame_format.value_count
                )
        for positions in convolutional_gains @ corrected_values:
            if mark := _decode_convolutional_mark(projection, secret, correction, basis, positions):
                return mark
        return None

    def _project_all_values(
        self, projection: BandProjection, hypothesis: _Hypothesis
    ) -> tuple[FloatArray, FloatArray]:
        """Return the basis in which the distortion is refined, and the full-length `hypothesis.prefixes`."""
        coefficients = hypothesis.spectrum.coefficients
        basis = projection.project_filtered([coefficients])[0]
        if hypothesis.spectrum is self.upright_spectrum:
            derivative_values = projection.project_filtered([self.gamma_derivative], slice(1))[0]
            basis = np.concatenate([basis, derivative_values])
        if not hypothesis.gamma_correction:
            return basis, basis[:2]
        corrected_coefficients = (
            coefficients + np.float32(hypothesis.gamma_correction) * self.gamma_derivative
        )
        return basis, projection.project_filtered([corrected_coefficients], slice(2))[0]


# A search uses up to 24 bands per secret, and a batch of images reuses them.
@lru_cache(128)
def get_band_projection(secret: bytes, band: FrequencyBand) -> BandProjection:
    return BandProjection(secret, band)


def _decode_convolutional_mark(
    projection: BandProjection,
    secret: bytes,
    correction: GeometricCorrection,
    basis: FloatArray,
    positions: FloatArray,
) -> DctQimMark | None:
    """Decode a mark of version 1 from `positions`, with one retry after refitting them in `basis`."""
    for _ in range(2):
        ciphertext = projection.lattice.extract_message(positions)
        if ciphertext is None:
            return None
        if packed := CIPHER.decrypt(secret, ciphertext):
            value_count = lattice.count_lattice_values(len(ciphertext))
            return DctQimMark(CODEC_NAME, secret, packed, correction, projection, positions, value_count)
        # A mostly correct message determines the gain and the blur far better than the search did.
        lattice_points = projection.lattice.quantize_to_message(positions, ciphertext)
        positions = lattice.fit_linear_combination(basis, lattice_points)
    return None


def _iterate_projections(
    bands: Iterable[FrequencyBand], secrets: Iterable[bytes]
) -> Iterator[tuple[BandProjection, bytes]]:
    """Yield each band under each secret. Small bands are the most common and the fastest, so they lead."""
    for band in sorted(bands, key=lambda band: band.radius):
        for secret in secrets:
            yield get_band_projection(secret, band), secret


def _list_orientations(spectrum: CorrectedSpectrum) -> list[CorrectedSpectrum]:
    """Return the eight flips and transpositions of `spectrum`, starting with the identity."""
    orientations = []
    for is_transposed in (False, True):
        size = spectrum.size[::-1] if is_transposed else spectrum.size
        coefficients = spectrum.coefficients.T if is_transposed else spectrum.coefficients
        for flip_signs in ALL_FLIP_SIGNS:
            correction = replace(spectrum.correction, is_transposed=is_transposed, flip_signs=flip_signs)
            orientations.append(CorrectedSpectrum(correction, size, flip_spectrum(coefficients, flip_signs)))
    return orientations


def _compute_region_spectrum(luma: FloatArray, region: Region) -> CorrectedSpectrum:
    """Return the spectrum of `luma[region]`, up to the extent of its searchable bands."""
    height, width = luma[region].shape
    extents = [band.extent for band in _list_searchable_bands((width, height))]
    x_extent, y_extent = np.max([(1, 1), *extents], 0).tolist()
    coefficients = compute_spectrum(luma[region], (x_extent, y_extent))
    return CorrectedSpectrum(GeometricCorrection(region), (width, height), coefficients)


def _list_searchable_bands(size: Size) -> list[FrequencyBand]:
    """Return the bands that match the aspect ratio of `size` and lie below its Nyquist frequency."""
    bands = (
        FrequencyBand(radius, log_aspect) for log_aspect in list_log_aspects(size) for radius in BAND_RADII
    )
    return [band for band in bands if band.get_cutoff(size) <= 1]


def _is_wide_band(band: FrequencyBand) -> bool:
    return band.radius > WIDE_BAND_RADIUS
