"""Adding a receipt's pattern and a signature to a frame, in as few passes over its samples as possible."""

from dataclasses import replace

import cv2
import numpy as np

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.coding.signature_grid import SIGNATURE_GRID_SHAPE
from stegacli.coding.splines import BoundingBox, project_onto_cells, synthesize_plane
from stegacli.media.image.image_io import Pixels
from stegacli.media.video.planes import (
    LUMA_BLACK_LEVEL,
    LUMA_RANGE_SCALE,
    LUMA_WEIGHTS,
    LUMA_WHITE_LEVEL,
    Frame,
    YuvFrame,
)
from stegacli.metrics import convert_mse_to_psnr
from stegacli.schemes.fingerprint.pattern import FingerprintPattern, scale_pattern
from stegacli.schemes.fingerprint.planes import downsample_plane, get_plane_size
from stegacli.schemes.video.text_watermark.embedder import SignatureEmbedder, compute_pattern_strength
from stegacli.schemes.video.text_watermark.letterbox import ActiveAreaTracker

# On a white slide, a signature would show as grey clouds. Limited-range luma has levels above white, which
# players show as white, so the background is raised to those. RGB has none, and there a slide is not signed.
MIN_SLIDE_WHITE_FRACTION = 0.3
MAX_SUPER_WHITE_LEVEL = 254
SUPER_WHITE_TABLE = (
    np.interp(
        range(256),
        (0, LUMA_WHITE_LEVEL - 5, LUMA_WHITE_LEVEL, 255),
        (0, LUMA_WHITE_LEVEL - 5, LUMA_WHITE_LEVEL + 7, 255),
    )
    .round()
    .astype(np.uint8)
)


class FrameSigner:
    """Marks the frames of one copy, in order. Without `signature_embedder` they get only `pattern`."""

    def __init__(self, signature_embedder: SignatureEmbedder | None, pattern: FingerprintPattern) -> None:
        self.frame_count = 0
        self.has_unsigned_slides = False
        self._signature_embedder = signature_embedder
        self._pattern = pattern
        self._area_tracker = ActiveAreaTracker()
        self._psnr_sum_db = 0.0

    @property
    def mean_psnr_db(self) -> float:
        return self._psnr_sum_db / self.frame_count

    def sign_frame(self, frame: Frame, seconds: float) -> Frame:
        if isinstance(frame, YuvFrame):
            return replace(frame, luma=self._sign_samples(frame.luma, seconds))
        if frame.shape[2] == 4:
            opacity = np.divide(frame[..., 3], 255, dtype=np.float32)
            return np.dstack([self._sign_samples(frame[..., :3], seconds, opacity), frame[..., 3]])
        return self._sign_samples(frame, seconds)

    def _sign_samples(self, samples: Pixels, seconds: float, opacity: FloatArray | None = None) -> Pixels:
        """`samples` is a limited-range luma plane, or full-range RGB."""
        editor = _SampleEditor(samples, opacity)
        embedder = self._signature_embedder
        if embedder and editor.is_slide:
            if editor.is_rgb:
                embedder = None
                self.has_unsigned_slides = True
            else:
                editor.raise_white_level()
        luma = editor.compute_luma(editor.samples)
        box = self._area_tracker.update_area(luma - editor.black_level)
        scale = editor.range_scale
        pattern = self._render_pattern(luma, box, seconds, compute_pattern_strength(embedder, scale) / scale)

        def apply_mark(mark: FloatArray) -> FloatArray:
            editor.apply_change(synthesize_plane(mark / scale, samples.shape, box) + pattern)
            return scale * project_onto_cells(editor.compute_luma(editor.result), box, SIGNATURE_GRID_SHAPE)

        if embedder:
            embedder.embed_cells(
                scale * project_onto_cells(luma + pattern, box, SIGNATURE_GRID_SHAPE), apply_mark
            )
        else:
            editor.apply_change(pattern)
        self.frame_count += 1
        self._psnr_sum_db += editor.measure_psnr()
        return editor.result

    def _render_pattern(
        self, luma: FloatArray, box: BoundingBox, seconds: float, strength: float
    ) -> FloatArray:
        """Return the pattern at the size of `luma`.

        It is zero outside `box`, so that black bars stay black.
        """
        small_pattern = self._pattern.render_masked_plane(
            downsample_plane(luma, self._pattern.band.size), seconds
        )
        pattern = scale_pattern(small_pattern, get_plane_size(luma), strength)
        left, top, right, bottom = map(int, box)
        pattern[:top] = 0
        pattern[bottom:] = 0
        pattern[:, :left] = 0
        pattern[:, right:] = 0
        return pattern


class _SampleEditor:
    """Adds a change of luma to one frame's samples, within their legal range."""

    def __init__(self, samples: Pixels, opacity: FloatArray | None) -> None:
        self.is_rgb = samples.ndim == 3
        # Full-range levels in one of its levels.
        self.range_scale = 1 if self.is_rgb else float(LUMA_RANGE_SCALE)
        self.black_level = 0 if self.is_rgb else LUMA_BLACK_LEVEL
        self.samples = samples
        self.result = samples
        self._source = samples
        self._opacity = opacity
        self._white_level = 255 if self.is_rgb else LUMA_WHITE_LEVEL
        self._limits: tuple[Pixels, Pixels] | None = None

    @property
    def is_slide(self) -> bool:
        return bool((self.samples[::8, ::8] >= self._white_level - 1).mean() > MIN_SLIDE_WHITE_FRACTION)

    def raise_white_level(self) -> None:
        self.samples = np.asarray(cv2.LUT(self.samples, SUPER_WHITE_TABLE), np.uint8)
        self._white_level = MAX_SUPER_WHITE_LEVEL

    def compute_luma(self, samples: Pixels) -> FloatArray:
        """Return the luma of `samples` as a detector sees it, composited on white."""
        luma = samples.astype(np.float32)
        if self.is_rgb:
            luma = luma @ LUMA_WEIGHTS
        return luma if self._opacity is None else 255 + self._opacity * (luma - 255)

    def apply_change(self, change: FloatArray) -> None:
        """Set `result` to `samples` plus `change`. A sample that is outside the range already stays there."""
        if self._limits is None:
            self._limits = (
                np.minimum(self.samples, self.black_level),
                np.maximum(self.samples, self._white_level),
            )
        lower_limits, upper_limits = self._limits
        channel_changes = cv2.merge([change] * 3) if self.is_rgb else change
        changed = cv2.add(self.samples, channel_changes, dtype=cv2.CV_8U)
        self.result = np.asarray(cv2.min(cv2.max(changed, lower_limits), upper_limits), np.uint8)

    def measure_psnr(self) -> float:
        """Return the PSNR of `result` as a player shows it, which is white above the white level."""
        displayed = self.result
        if self.samples is not self._source:
            displayed = np.minimum(self.result, np.maximum(self._source, LUMA_WHITE_LEVEL))
        squared_error = cv2.norm(displayed, self._source, cv2.NORM_L2SQR)
        return convert_mse_to_psnr(squared_error / displayed.size * self.range_scale**2)
