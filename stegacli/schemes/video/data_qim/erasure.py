"""Erasing the files that a video carries.

Moving every value to a random position is not enough. A codec attenuates the existing mark and the random
perturbation alike, so half of the mark's correlation returns in a re-encoded copy. In static patches the mark
is therefore subtracted first, estimated as the difference from neighboring frames. In moving patches, some
values get noise of twice the width, whose correlation returns with the opposite sign and cancels that of the
other values.
"""

import secrets
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import fmean

import numpy as np

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.crypto.stream import KeyedStream
from stegacli.media.video.color_conversion import ColorConverter
from stegacli.media.video.planes import LUMA_BLACK_LEVEL, LUMA_RANGE_SCALE, Frame, YuvFrame
from stegacli.media.video.playback import PlaybackMetadata
from stegacli.media.video.tracks.remuxing import TrackSelection
from stegacli.media.video.video import (
    FrameFormat,
    FrameSelector,
    TimedFrame,
    Video,
    read_checked_timed_frames,
    select_every_frame,
)
from stegacli.metrics import compute_mse
from stegacli.progress import NO_PROGRESS
from stegacli.schemes.video.data_qim.extractor import extract_header
from stegacli.schemes.video.data_qim.grid import VALUES_PER_PATCH
from stegacli.schemes.video.data_qim.layout import BASE_VALUE_COUNT
from stegacli.schemes.video.data_qim.synchronization import SynchronizationResult
from stegacli.schemes.video.data_qim.trial_encoding import count_frames_per_message

NEIGHBOR_OFFSETS = (-2, -1, 1, 2)  # In messages.
# A patch is static if its mean absolute difference from the neighboring frames is below this many lattice
# steps. The mark alone accounts for 0.27.
MAX_STATIC_DIFFERENCE = 0.4
# With wide noise on this fraction of the values, the two correlations cancel after x264 at CRF 23 to 28.
WIDE_NOISE_FRACTION = 0.6


class ErasedVideo(Video):
    """The frames of `video` without the mark that `synchronization` describes."""

    def __init__(self, video: Video, synchronization: SynchronizationResult) -> None:
        super().__init__(video.source, NO_PROGRESS)
        self.metadata = video.metadata
        self._video = video
        self._synchronization = synchronization
        # Without a header no data can be extracted, so it is enough to erase the base patches.
        header = extract_header(video, synchronization)
        self._value_count = header.value_count if header else BASE_VALUE_COUNT
        self._frames_per_message = count_frames_per_message(video, synchronization.grid.level)
        self._mse_by_frame: dict[int, float] = {}  # Of the erasure, in 8-bit RGB levels.

    def read_timed_frames(
        self, frame_format: FrameFormat = "rgb", is_selected: FrameSelector = select_every_frame
    ) -> Iterator[TimedFrame]:
        random_stream = KeyedStream(secrets.token_bytes(32), "erasure")
        compared_frames = self._compare_with_neighbors(self._measure_frames(frame_format))
        for frame_index, (timed_frame, differences) in enumerate(compared_frames):
            if is_selected(frame_index):
                displacements = _draw_displacements(differences, random_stream)
                erased_frame = self._displace_values(timed_frame.frame, displacements)
                self._mse_by_frame[frame_index] = _measure_mse(timed_frame.frame, erased_frame)
                yield timed_frame._replace(frame=erased_frame)

    def get_playback(self, timestamps: tuple[int, ...] = ()) -> PlaybackMetadata:
        return self._video.get_playback(timestamps)

    def probe_playback(self) -> PlaybackMetadata:
        return self._video.probe_playback()

    def list_auxiliary_tracks(self) -> list[TrackSelection]:
        return self._video.list_auxiliary_tracks()

    @property
    def mean_mse(self) -> float:
        """The mean squared change of the frames that have been read, in 8-bit RGB levels."""
        return fmean(self._mse_by_frame.values())

    def _measure_frames(self, frame_format: FrameFormat) -> Iterator[tuple[TimedFrame, FloatArray]]:
        """Yield each source frame with its lattice positions."""
        converter = ColorConverter()
        for timed_frame in read_checked_timed_frames(self._video, frame_format):
            positions = self._synchronization.measure_positions(
                converter.ensure_yuv(timed_frame.frame), self._value_count
            )
            yield timed_frame, positions

    def _compare_with_neighbors(
        self, measured_frames: Iterable[tuple[TimedFrame, FloatArray]]
    ) -> Iterator[tuple[TimedFrame, FloatArray]]:
        """Yield each frame with the mean positions of its neighbors minus its positions.

        The differences of a frame without neighbors are infinite.
        """
        frame_offsets = [offset * self._frames_per_message for offset in NEIGHBOR_OFFSETS]
        pending_frames = deque[tuple[int, TimedFrame]]()
        positions_by_frame: dict[int, FloatArray] = {}

        def pop_frame() -> tuple[TimedFrame, FloatArray]:
            frame_index, timed_frame = pending_frames.popleft()
            neighbor_indices = [frame_index + offset for offset in frame_offsets]
            neighbor_positions = [
                positions_by_frame[index] for index in neighbor_indices if index in positions_by_frame
            ]
            positions_by_frame.pop(min(neighbor_indices), None)
            if not neighbor_positions:
                return timed_frame, np.full(self._value_count, np.inf, np.float32)
            return timed_frame, np.mean(neighbor_positions, 0) - positions_by_frame[frame_index]

        for frame_index, (timed_frame, positions) in enumerate(measured_frames):
            pending_frames.append((frame_index, timed_frame))
            positions_by_frame[frame_index] = positions
            if len(pending_frames) > max(frame_offsets):
                yield pop_frame()
        while pending_frames:
            yield pop_frame()

    def _displace_values(self, frame: Frame, displacements: FloatArray) -> Frame:
        """Return `frame` with its values moved by `displacements`, in steps. Black bars stay black."""
        plane = frame.luma if isinstance(frame, YuvFrame) else frame[..., 0]
        perturbation = self._synchronization.grid.synthesize_perturbation(
            displacements * np.float32(self._synchronization.step), plane.astype(np.float32)
        )
        if isinstance(frame, YuvFrame):
            perturbation *= frame.luma > LUMA_BLACK_LEVEL
            return replace(frame, luma=np.rint(frame.luma + perturbation).clip(0, 255).astype(np.uint8))
        perturbation *= frame[..., :3].any(2) * LUMA_RANGE_SCALE
        erased_frame = frame.copy()
        erased_frame[..., :3] = np.rint(frame[..., :3] + perturbation[..., None]).clip(0, 255)
        return erased_frame


def _measure_mse(frame: Frame, erased_frame: Frame) -> float:
    """Return the mean squared difference of the two frames, in 8-bit RGB levels."""
    if isinstance(frame, YuvFrame) and isinstance(erased_frame, YuvFrame):
        return compute_mse(frame.luma, erased_frame.luma) * float(LUMA_RANGE_SCALE) ** 2
    return compute_mse(np.asarray(frame)[..., :3], np.asarray(erased_frame)[..., :3])


def _draw_displacements(differences: FloatArray, random_stream: KeyedStream) -> FloatArray:
    """Return an erasing displacement for each value, in lattice steps.

    Noise of either width leaves a value uniform modulo the step, and thus independent of its bit.
    """
    value_count = len(differences)
    patch_differences = np.abs(differences).reshape(-1, VALUES_PER_PATCH).mean(1)
    is_static = (patch_differences < MAX_STATIC_DIFFERENCE).repeat(VALUES_PER_PATCH)
    has_wide_noise = ~is_static & (random_stream.draw_fractions(value_count) < WIDE_NOISE_FRACTION)
    noise = (random_stream.draw_fractions(value_count) - 0.5) * np.where(has_wide_noise, 2, 1)
    mark_cancellation = np.where(is_static, differences.clip(-0.5, 0.5), 0)
    return (noise + mark_cancellation).astype(np.float32)
