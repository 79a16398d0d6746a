"""Computing the signature's perturbation of each frame, in the domain of its cells."""

from collections.abc import Callable

import numpy as np

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.coding.signature_grid import MIN_SIGNATURE_SIDE_PIXELS
from stegacli.crypto.keys import Key
from stegacli.errors import InputError
from stegacli.files.inputs import Input
from stegacli.media.image.image_io import Size
from stegacli.metrics import convert_psnr_to_mse
from stegacli.schemes.video.text_watermark.code import SignatureCode

# Values move this fraction of the way to the lattice. The rest would cost more power than it gains
# (Costa's scaling).
DISTORTION_COMPENSATION = 0.88
# A value keeps its previous lattice point up to this many steps away, so that noise does not make it jump.
HYSTERESIS_THRESHOLD = 0.6
MIN_PSNR_DB = 45.5  # Of the signature alone, before rounding adds its error.
PATTERN_PSNR_DB = 48.05  # Of a receipt's pattern alone.
TOTAL_PSNR_DB = 44.6  # Of both together.
MAX_CORRECTION_COUNT = 3
RESIDUAL_TOLERANCE = 0.04  # A standard deviation, in lattice steps.

# Adds a perturbation, given as cells, to a frame. Returns the frame's cells after clipping and rounding.
ApplyMark = Callable[[FloatArray], FloatArray]


def check_signature_frame_size(source: Input, size: Size) -> None:
    """Raise InputError if frames of `size` are too small for a signature."""
    width, height = size
    if min(width, height) < MIN_SIGNATURE_SIDE_PIXELS:
        raise InputError(
            f"{source}: is too small to sign, at {width}×{height}",
            f"It needs {MIN_SIGNATURE_SIDE_PIXELS} pixels a side.",
        )


class SignatureEmbedder:
    """Embeds `text` in the frames of one video, which must be given in order."""

    def __init__(self, key: Key, text: str) -> None:
        self._code = SignatureCode(key)
        self._ciphertext = self._code.encrypt_text(text)
        self._previous_points: FloatArray | None = None
        self.last_mark_power = convert_psnr_to_mse(MIN_PSNR_DB)

    def get_pattern_strength(self, quantization_step: float) -> float:
        return compute_pattern_strength(self, quantization_step)

    def embed_cells(self, frame_cells: FloatArray, apply_mark: ApplyMark) -> FloatArray:
        """Return the perturbation of `frame_cells`. The last call of `apply_mark` was given that result."""
        code = self._code
        max_power = convert_psnr_to_mse(MIN_PSNR_DB)
        positions = code.project_cells(frame_cells)
        points = code.lattice.quantize_to_message(positions, self._ciphertext)
        positions = positions[: len(points)]
        if self._previous_points is not None:
            keeps_previous_point = np.abs(self._previous_points - positions) < HYSTERESIS_THRESHOLD
            points = np.where(keeps_previous_point, self._previous_points, points)
        self._previous_points = points

        displacements = DISTORTION_COMPENSATION * (points - positions)
        power = np.square(code.synthesize_cells(displacements)).mean()
        displacements *= min(1, np.sqrt(max_power / max(float(power), 1e-9)))
        target_positions = positions + displacements

        def measure_residuals(mark_cells: FloatArray) -> FloatArray:
            return target_positions - code.project_cells(apply_mark(mark_cells))[: len(points)]

        # Clipping at black or white removes part of the perturbation, so the residual is added again.
        mark_cells = code.synthesize_cells(displacements)
        residuals = measure_residuals(mark_cells)
        for _ in range(MAX_CORRECTION_COUNT):
            if residuals.std() < RESIDUAL_TOLERANCE:
                break
            mark_cells = mark_cells + code.synthesize_cells(residuals)
            residuals = measure_residuals(mark_cells)
        self.last_mark_power = min(float(np.square(mark_cells).mean()), max_power)
        return mark_cells


def compute_pattern_strength(embedder: SignatureEmbedder | None, quantization_step: float) -> float:
    """Return the RMS amplitude of a receipt's pattern, in levels.

    The pattern gets the power that remains after the signature of `embedder` and after rounding the samples
    to multiples of `quantization_step`.
    """
    signature_power = embedder.last_mark_power if embedder else 0
    power = min(convert_psnr_to_mse(PATTERN_PSNR_DB), convert_psnr_to_mse(TOTAL_PSNR_DB) - signature_power)
    rounding_power = quantization_step**2 / 12
    return (power - rounding_power) ** 0.5
