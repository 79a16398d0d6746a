"""The reference of a source: a downscaled, unmarked copy, and a manifest whose digest identifies it.

Stored fields and messages for users call the source a "work", and its reference a "small copy".
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from stegacli.errors import InputError
from stegacli.files.container import HeaderRecord
from stegacli.files.inputs import Input
from stegacli.media.image.image_io import Pixels, Size, limit_size, read_srgb_pixels
from stegacli.media.image.tagged_image import JPEG_FORMAT, TaggedImage, create_tagged_image
from stegacli.media.video.planes import Frame, get_frame_size
from stegacli.media.video.playback import PlaybackMetadata
from stegacli.media.video.reader import open_video
from stegacli.media.video.video import (
    FrameFormat,
    FrameSelector,
    TimedFrame,
    Video,
    VideoMetadata,
    read_checked_timed_frames,
    select_every_frame,
)
from stegacli.media.video.writer import encode_mp4_in_memory, scale_crf
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.fingerprint.pattern import PatternBand
from stegacli.schemes.fingerprint.planes import Plane, extract_luma, resize_plane
from stegacli.threads import prefetch_items

MAX_IMAGE_REFERENCE_SIDE = 1024
MAX_VIDEO_REFERENCE_SIDE = 640
# The short side of a panorama's reference is stretched to this.
MIN_REFERENCE_SIDE = 16
# A source with a shorter side cannot be marked.
MIN_SOURCE_SIDE = 64
FRAMES_PER_PART = 100
REFERENCE_IMAGE_FORMAT = replace(JPEG_FORMAT, save_options={"quality": 85, "optimize": True})
REFERENCE_VIDEO_CRF = 21

HexDigest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
ReferenceSide = Annotated[int, Field(ge=MIN_REFERENCE_SIDE, le=MAX_IMAGE_REFERENCE_SIDE)]


class ReferenceManifest(HeaderRecord, frozen=True):
    size: tuple[ReferenceSide, ReferenceSide]
    # The start time of each video frame, in milliseconds. Empty for an image.
    starts: tuple[Annotated[int, Field(ge=0, lt=2**40)], ...]
    # The digests of one JPEG, or of one MP4 for every FRAMES_PER_PART frames.
    parts: tuple[HexDigest, ...]

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        expected_part_count = max(1, math.ceil(len(self.starts) / FRAMES_PER_PART))
        if len(self.parts) != expected_part_count:
            raise ValueError(f"parts has {len(self.parts)} digests; expected {expected_part_count}")
        if (np.diff(self.starts) < 0).any():
            raise ValueError("starts is not in ascending order")
        return self


class DamagedReferenceError(InputError):
    """A store cannot read the manifest or a part of a reference. The store has recorded the damage."""


def compute_digest(data: bytes) -> str:
    """Return the SHA-256 of `data`, in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


class Reference:
    """A reference that is decoded on demand. `read_part` returns the encoded part with a given index."""

    def __init__(self, manifest_json: bytes, read_part: Callable[[int], bytes]) -> None:
        self.manifest_json = manifest_json
        self.read_part = read_part
        self.digest = compute_digest(manifest_json)
        self.manifest = ReferenceManifest.model_validate_json(manifest_json)
        self.size = self.manifest.size
        self.is_video = bool(self.manifest.starts)
        self.frame_times = np.array(self.manifest.starts or [0]) / 1000  # in seconds
        self._get_part_lumas = lru_cache(4)(self._decode_part_lumas)

    @classmethod
    def from_image(cls, image: TaggedImage) -> "Reference":
        size = _get_reference_size(image.size, MAX_IMAGE_REFERENCE_SIDE)
        opaque_image = image if image.alpha is None else create_tagged_image(image.composite_on_white())
        resized_image = TaggedImage(np.atleast_3d(resize_plane(opaque_image.color, size)))
        return cls._from_parts(size, [], [resized_image.encode(REFERENCE_IMAGE_FORMAT, False)])

    @classmethod
    def from_video(cls, video: Video, progress: Progress) -> "Reference":
        width, height = _get_reference_size(video.metadata.size, MAX_VIDEO_REFERENCE_SIDE)
        size = (width // 2 * 2, height // 2 * 2)  # chroma subsampling needs even sides
        time_base = video.probe_playback().time_base
        # The coding error is noise in every score, and a small video has few pixels to average it out.
        options = {"crf": f"{scale_crf(REFERENCE_VIDEO_CRF, size):.1f}", "preset": "veryfast"}
        start_times_ms = []

        def renumber_frames(timed_frames: Iterable[TimedFrame]) -> Iterator[TimedFrame]:
            """Give the frames of one part a constant rate. The manifest records their real start times."""
            for index, timed_frame in enumerate(timed_frames):
                start_times_ms.append(round(1000 * timed_frame.start * time_base))
                yield TimedFrame(timed_frame.frame, index, index + 1)

        frames: Iterator[TimedFrame] = prefetch_items(read_checked_timed_frames(video, "planes"))
        frames = progress.track("Making the receipt", frames, video.metadata.frame_count)
        parts = []
        for first_frame in frames:
            part_frames = renumber_frames(chain([first_frame], islice(frames, FRAMES_PER_PART - 1)))
            mp4 = encode_mp4_in_memory(part_frames, options, size, PlaybackMetadata.from_constant_rate(1))
            parts.append(mp4.read_prefix(mp4.get_size()))
        return cls._from_parts(size, start_times_ms, parts)

    @classmethod
    def _from_parts(cls, size: Size, start_times_ms: list[int], parts: list[bytes]) -> "Reference":
        part_digests = tuple(map(compute_digest, parts))
        manifest = ReferenceManifest(size=size, starts=tuple(start_times_ms), parts=part_digests)
        return cls(manifest.model_dump_json().encode(), parts.__getitem__)

    @cached_property
    def band(self) -> PatternBand:
        return PatternBand(self.size, self.is_video)

    def get_luma(self, frame_index: int) -> Plane:
        part_index, index_in_part = divmod(frame_index, FRAMES_PER_PART)
        return self._get_part_lumas(part_index)[index_in_part]

    def decode_rgb_frame(self, frame_index: int) -> Pixels:
        part_index, index_in_part = divmod(frame_index, FRAMES_PER_PART)
        pixels = self.decode_part(part_index, "rgb")[index_in_part]
        assert isinstance(pixels, np.ndarray)
        return pixels

    def decode_part(self, part_index: int, frame_format: FrameFormat) -> list[Frame]:
        """Return the frames of one part. Raise InputError unless it matches the manifest."""
        part = self.read_part(part_index)
        source = Input(Path("the receipt's small copy"), part)
        if compute_digest(part) == self.manifest.parts[part_index]:
            expected_count = min(FRAMES_PER_PART, len(self.frame_times) - part_index * FRAMES_PER_PART)
            decoded_frames = islice(self._decode_frames(source, frame_format), expected_count)
            frames = [frame for frame in decoded_frames if get_frame_size(frame) == self.size]
            if len(frames) == expected_count:
                return frames
        raise InputError(f"{source} is not the one that was signed", "Export the receipt again.")

    def _decode_frames(self, source: Input, frame_format: FrameFormat) -> Iterator[Frame]:
        if self.is_video:
            for timed_frame in open_video(source, NO_PROGRESS).read_timed_frames(frame_format):
                yield timed_frame.frame
        else:
            yield read_srgb_pixels(source)[..., :3]

    def _decode_part_lumas(self, part_index: int) -> list[Plane]:
        return [extract_luma(frame) for frame in self.decode_part(part_index, "planes")]


class ReferenceVideo(Video):
    """Presents a reference as a video, so that it can be traced like any other suspect."""

    def __init__(self, source: Input, reference: Reference) -> None:
        super().__init__(source, NO_PROGRESS)
        start_times_ms = reference.manifest.starts or (0,)
        self._reference = reference
        self._timestamps_ms = (*start_times_ms, start_times_ms[-1] + 1)
        self.metadata = VideoMetadata(reference.size, len(start_times_ms), "receipt", is_lossless=False)

    def read_timed_frames(
        self, frame_format: FrameFormat = "rgb", is_selected: FrameSelector = select_every_frame
    ) -> Iterator[TimedFrame]:
        part_count = len(self._reference.manifest.parts)
        parts = (self._reference.decode_part(part_index, frame_format) for part_index in range(part_count))
        for index, frame in enumerate(chain.from_iterable(parts)):
            if is_selected(index):
                yield TimedFrame(frame, self._timestamps_ms[index], self._timestamps_ms[index + 1])

    def get_playback(self, timestamps: tuple[int, ...] = ()) -> PlaybackMetadata:
        return PlaybackMetadata(self._timestamps_ms, Fraction(1, 1000))


def _get_reference_size(source_size: Size, max_side: int) -> Size:
    width, height = limit_size(source_size, max_side)
    return max(MIN_REFERENCE_SIDE, width), max(MIN_REFERENCE_SIDE, height)
