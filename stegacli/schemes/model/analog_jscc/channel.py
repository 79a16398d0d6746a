"""The modulation between a frame's code and the projections of its blocks on the detail patterns.

Each frame's code goes through its own keyed orthogonal transform. The frame's pilots are prepended, and both
go through the model's transform. That spreads the pilots over the whole frame, so damage at any position
affects them as much as the code.
"""

import numpy as np

from stegacli.coding.orthogonal_transform import FloatArray, KeyedOrthogonalTransform
from stegacli.crypto.stream import KeyedStream
from stegacli.schemes.model.layout import PILOT_COUNT

PILOT_AMPLITUDE = 4.0
# Five times the rounding noise. Unrelated values pass with a probability below 1e-25 for each frame index.
MAX_PILOT_NOISE_RMS = 1.5
# On a black frame, rounding would erase a weak code. A known dither keeps the signal above that threshold.
DITHER_AMPLITUDE = 0.8


class AnalogChannel:
    def __init__(self, secret: bytes, frame_count: int, values_per_frame: int) -> None:
        self.code_capacity = values_per_frame - PILOT_COUNT
        self._secret = secret
        pilot_signs = KeyedStream(secret, "pilots").draw_signs(frame_count * PILOT_COUNT)
        self._pilots = PILOT_AMPLITUDE * pilot_signs.reshape(frame_count, PILOT_COUNT)
        self._model_transform = KeyedOrthogonalTransform(KeyedStream(secret, "model mix"), values_per_frame)

    def modulate_code(self, frame_index: int, code: FloatArray) -> FloatArray:
        """Return the frame's projections for `code`, which has at most `code_capacity` values."""
        frame_transform, dither = self._derive_frame_modulation(frame_index)
        spread_code = frame_transform.apply_forward(np.pad(code, (0, self.code_capacity - len(code))))
        return self._model_transform.apply_forward(
            np.concatenate([self._pilots[frame_index], spread_code + dither])
        )

    def demodulate_code(self, projections: FloatArray) -> tuple[int, FloatArray] | None:
        """Return the frame's index and code, or None if `projections` are damaged or use another secret."""
        received_pilots, dithered_code = np.split(
            self._model_transform.apply_inverse(projections), [PILOT_COUNT]
        )
        frame_index = int((self._pilots @ received_pilots).argmax())
        pilot_error = np.square(received_pilots - self._pilots[frame_index]).mean()
        # The negated comparison also rejects NaN.
        if not pilot_error < MAX_PILOT_NOISE_RMS**2:
            return None
        frame_transform, dither = self._derive_frame_modulation(frame_index)
        return frame_index, frame_transform.apply_inverse(dithered_code - dither)

    def _derive_frame_modulation(self, frame_index: int) -> tuple[KeyedOrthogonalTransform, FloatArray]:
        """Return the frame's transform and dither, which are drawn from one stream in that order."""
        stream = KeyedStream(self._secret, f"frame {frame_index}")
        frame_transform = KeyedOrthogonalTransform(stream, self.code_capacity)
        dither = DITHER_AMPLITUDE * stream.draw_signs(self.code_capacity)
        return frame_transform, dither
