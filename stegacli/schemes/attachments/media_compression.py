"""Images and videos as attachments: unchanged if they fit, and otherwise compressed until they do."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from pathlib import Path, PurePosixPath
from statistics import fmean

from stegacli.coding.payload_format import MAX_PAYLOAD_BYTES
from stegacli.errors import InputError
from stegacli.files.inputs import Input
from stegacli.files.paths import PathSet
from stegacli.media.image.image_io import get_image_size, read_srgb_pixels
from stegacli.media.image.secondary_content import report_secondary_content
from stegacli.media.image.tagged_image import FORMATS_BY_SUFFIX, TaggedImage, check_output_format
from stegacli.media.video.reader import open_video
from stegacli.media.video.video import Video, read_checked_timed_frames
from stegacli.media.video.writer import encode_mp4_in_memory
from stegacli.metrics import IDENTICAL_PSNR_DB, compute_mse, convert_mse_to_psnr, psnr
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.attachments import bundle
from stegacli.schemes.attachments.bundle import AttachmentFiles
from stegacli.schemes.attachments.image_names import NamedImage, truncate_stem

MIN_COMPRESSED_PSNR_DB = 30
MAX_COMPRESSED_PSNR_DB = 46
# An MP4 file needs this much for each frame, even if the video is static.
MIN_BYTES_PER_FRAME = 12
# Both ranges run from the lowest quality to the highest.
AVIF_QUALITIES = range(10, 100, 6)
VIDEO_CRFS = range(42, 10, -2)
AVIF_SPEED = 7
MAX_SUFFIX_LENGTH = 9


@dataclass(frozen=True)
class HiddenFile:
    # The name under which `reveal` writes the file.
    name: str
    bytes: int
    original_bytes: int
    # None if the file is unchanged.
    psnr: float | None


@dataclass(frozen=True)
class _EncodedMedia:
    data: bytes
    # The suffix of the new format, or None for the unchanged original.
    suffix: str | None
    psnr_db: float


class MediaCompressor:
    """Converts `media` to attachments, and merges them with the `other_files`, which are never changed."""

    def __init__(
        self, media: Sequence[NamedImage], other_files: AttachmentFiles, discard: bool, progress: Progress
    ) -> None:
        self._media = media
        self._other_files = other_files
        self._progress = progress
        self.is_empty = not media
        self._videos = {
            item: open_video(item.source, progress, discard) for item in media if item.is_animated
        }
        self._encode_cached: Callable[[NamedImage, int], _EncodedMedia] = cache(self._encode_media)

    def collect_unchanged_files(self) -> tuple[AttachmentFiles, list[HiddenFile]] | None:
        """Return all attachments without compression, and a record of each image and video.

        Return None if they are too large for any carrier.
        """
        # The later pages of a multi-page file are already in that file.
        whole_files = [item for item in self._media if item.source.page_index is None]
        media_bytes = sum(item.source.get_size() for item in whole_files)
        other_bytes = sum(len(data) for data in self._other_files.values())
        if media_bytes + other_bytes > 0.99 * MAX_PAYLOAD_BYTES:
            return None
        return self._merge_files([(item, _read_original(item)) for item in whole_files])

    def compress_to_capacity(
        self, capacity_bytes: int, create_error: Callable[[int], InputError]
    ) -> tuple[AttachmentFiles, list[HiddenFile]]:
        """Return all attachments at the highest PSNR that fits, and a record of each image and video.

        If the lowest PSNR does not fit in `capacity_bytes`, raise `create_error(required_bytes)`.
        """
        # This lower bound rejects a long video without encoding it.
        required_bytes = sum(
            MIN_BYTES_PER_FRAME * video.metadata.frame_count for video in self._videos.values()
        )
        if required_bytes <= capacity_bytes:
            required_bytes = self._measure_packed_bytes(MIN_COMPRESSED_PSNR_DB)
        if required_bytes > capacity_bytes:
            raise create_error(required_bytes)

        target_psnrs_db = range(MIN_COMPRESSED_PSNR_DB, MAX_COMPRESSED_PSNR_DB + 1)
        first_oversized_index = bisect_left(
            target_psnrs_db,
            True,
            lo=1,
            key=lambda psnr_db: self._measure_packed_bytes(psnr_db) > capacity_bytes,
        )
        files, hidden_files = self._compress_to_psnr(target_psnrs_db[first_oversized_index - 1])
        self._report_omitted_content(hidden_files)
        self._report_compression(hidden_files)
        return files, hidden_files

    def _report_omitted_content(self, hidden_files: list[HiddenFile]) -> None:
        for video in self._videos.values():
            video.report_omitted_content()
        for item, hidden_file in zip(self._media, hidden_files, strict=True):
            if hidden_file.psnr is not None and item not in self._videos:
                report_secondary_content(item.source, self._progress)

    def _report_compression(self, hidden_files: list[HiddenFile]) -> None:
        compressed_files = [file for file in hidden_files if file.psnr is not None]
        if not compressed_files:
            return
        min_psnr_db = min(file.psnr or 0 for file in compressed_files)
        original_bytes = sum(file.original_bytes for file in compressed_files)
        compressed_bytes = sum(file.bytes for file in compressed_files)
        if len(compressed_files) == 1:
            subject = compressed_files[0].name
            quality = f"{min_psnr_db:.1f} dB"
        else:
            subject = f"{len(compressed_files):,} files"
            quality = f"{min_psnr_db:.1f} dB or more"
        self._progress.note(
            f"To fit, {subject} went from {original_bytes:,} to {compressed_bytes:,} bytes, at {quality}."
        )

    def _measure_packed_bytes(self, target_psnr_db: int) -> int:
        files, _ = self._compress_to_psnr(target_psnr_db)
        return len(bundle.pack_files(files))

    def _compress_to_psnr(self, target_psnr_db: int) -> tuple[AttachmentFiles, list[HiddenFile]]:
        items = self._progress.track(f"Compressing to {target_psnr_db} dB", self._media, len(self._media))
        return self._merge_files([(item, self._select_encoding(item, target_psnr_db)) for item in items])

    def _select_encoding(self, item: NamedImage, target_psnr_db: int) -> _EncodedMedia:
        """Return the lowest quality that reaches `target_psnr_db`, or the original if that is better."""
        quality_count = len(VIDEO_CRFS if item in self._videos else AVIF_QUALITIES)
        quality_index = bisect_left(
            range(quality_count),
            float(target_psnr_db),
            key=lambda index: self._encode_cached(item, index).psnr_db,
        )
        encoded = self._encode_cached(item, min(quality_index, quality_count - 1))
        is_target_unreachable = quality_index == quality_count
        is_original_better = is_target_unreachable or item.source.get_size() <= len(encoded.data)
        is_original_usable = item.source.page_index is None and item.source.get_size() < MAX_PAYLOAD_BYTES / 2
        if is_original_better and is_original_usable:
            return _read_original(item)
        return encoded

    def _encode_media(self, item: NamedImage, quality_index: int) -> _EncodedMedia:
        if item in self._videos:
            return _encode_video(self._videos[item], VIDEO_CRFS[quality_index])
        return _encode_image(item, AVIF_QUALITIES[quality_index])

    def _merge_files(
        self, encoded_items: list[tuple[NamedImage, _EncodedMedia]]
    ) -> tuple[AttachmentFiles, list[HiddenFile]]:
        """Return the other files together with `encoded_items`, which get names that do not conflict."""
        files = dict(self._other_files)
        used_paths = PathSet()
        for name in files:
            used_paths.add(name)
        hidden_files = []
        for item, encoded in encoded_items:
            path = PurePosixPath(item.name)
            suffix = encoded.suffix or path.suffix[:MAX_SUFFIX_LENGTH]
            name = next(name for name in _generate_candidate_names(path, suffix) if used_paths.add(name))
            files[name] = encoded.data
            psnr_db = None if encoded.suffix is None else encoded.psnr_db
            hidden_files.append(HiddenFile(name, len(encoded.data), item.source.get_size(), psnr_db))
        return files, hidden_files


def _generate_candidate_names(path: PurePosixPath, suffix: str) -> Iterator[str]:
    """Yield names for `path` without end, in order of preference: a.avif, a-2.avif, and so on."""
    stem = truncate_stem(path.stem)
    yield str(path.with_name(f"{stem}{suffix}"))
    for number in range(2, 99):
        yield str(path.with_name(f"{stem}-{number}{suffix}"))
    for number in count(1):
        yield f"hidden-{number}{suffix}"


def _read_original(item: NamedImage) -> _EncodedMedia:
    return _EncodedMedia(item.source.read_prefix(item.source.get_size()), None, IDENTICAL_PSNR_DB)


def _encode_video(video: Video, crf: int) -> _EncodedMedia:
    encoder_options = {"preset": "medium", "crf": str(crf)}
    tracks = [replace(track, compact_audio=True) for track in video.list_auxiliary_tracks()]
    mp4_file = encode_mp4_in_memory(
        read_checked_timed_frames(video, "planes"),
        encoder_options,
        video.metadata.size,
        video.probe_playback(),
        tracks,
    )
    frame_errors = map(compute_mse, video.read_frames(), open_video(mp4_file, NO_PROGRESS).read_frames())
    data = mp4_file.read_prefix(mp4_file.get_size())
    return _EncodedMedia(data, ".mp4", convert_mse_to_psnr(fmean(frame_errors)))


def _encode_image(item: NamedImage, quality: int) -> _EncodedMedia:
    pixels = read_srgb_pixels(item.source)
    avif_format = FORMATS_BY_SUFFIX[".avif"]
    check_output_format(get_image_size(pixels), avif_format, False, item.name)
    save_options = avif_format.save_options | {"quality": quality, "speed": AVIF_SPEED}
    alpha = pixels[..., 3:] if pixels.shape[2] == 4 else None
    image = TaggedImage(pixels[..., :3], alpha)
    data = image.encode(replace(avif_format, save_options=save_options), lossless=False)
    decoded_pixels = read_srgb_pixels(Input(Path("copy.avif"), data))
    return _EncodedMedia(data, ".avif", psnr(decoded_pixels, pixels))
