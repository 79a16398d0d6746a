"""The covert suite's cover tiles, and its two tables of detection results."""

import io
import secrets
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from stegacli.api.embed import embed
from stegacli.api.fit import fit
from stegacli.api.image_embed import image_embed
from stegacli.api.video_embed import video_embed
from stegacli.benchmark.context import BenchmarkContext
from stegacli.benchmark.covert.detectors import (
    FOLD_COUNT,
    compute_detection_auc,
    compute_jpeg_features,
    compute_pixel_features,
)
from stegacli.benchmark.covert.methods import JPEG_QUALITY, CoverTile, EmbeddingMethod, list_methods
from stegacli.benchmark.tables import Chart, Row, Table
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.crypto.keys import Key
from stegacli.files.inputs import Input
from stegacli.media.image.image_io import Pixels, get_image_size, read_image_metadata, read_srgb_pixels
from stegacli.media.image.in_memory import load_pixels
from stegacli.media.image.jpeg.jpeg_file import JpegFile
from stegacli.media.image.tagged_image import TaggedImage
from stegacli.media.video.reader import open_video
from stegacli.media.video.video import Video
from stegacli.media.video.writer import MP4, write_timed_frames
from stegacli.nerv.model_video import ModelVideo
from stegacli.progress import NO_PROGRESS
from stegacli.schemes.registry import get_image_codecs
from stegacli.settings import Settings

DOMAINS = ("grey", "colour", "JPEG")
TILE_SIDE = 256
QUICK_COVER_COUNT = 48

IMAGE_PAYLOAD_BYTES_BY_LEVEL = {"jpeg": 32, "crop": 12}
MAX_MARKED_IMAGE_COUNT = 24
VIDEO_PAYLOAD_BYTES = 1000
VIDEO_FRAME_COUNT = 100
SAMPLED_FRAME_COUNT = 10
HIDDEN_IMAGE_SIDE = 128


@dataclass(frozen=True)
class FeaturePair:
    cover_features: FloatArray
    stego_features: FloatArray
    group_index: int  # Pairs with similar content share a group, and therefore a cross-validation fold.


def run_suite(context: BenchmarkContext) -> Iterator[Table]:
    max_cover_count = None if context.is_full else QUICK_COVER_COUNT
    covers = list(islice(_generate_cover_tiles(context.images), max_cover_count))
    if not _spans_several_folds(cover.image_index for cover in covers):
        context.progress.note(
            f"The covert suite needs two photos of {TILE_SIDE} pixels a side, or JPEGs of twice that."
        )
        return
    yield _measure_steganography(context, covers)
    if context.is_full:
        yield _measure_watermarks(context)


def _spans_several_folds(group_indices: Iterable[int]) -> bool:
    return len({index % FOLD_COUNT for index in group_indices}) > 1


def _compute_auc(pairs: list[FeaturePair]) -> float:
    return compute_detection_auc(
        np.array([pair.cover_features for pair in pairs]),
        np.array([pair.stego_features for pair in pairs]),
        np.array([pair.group_index for pair in pairs]),
    )


def _split_into_tiles(pixels: Pixels) -> list[Pixels]:
    width, height = get_image_size(pixels)
    tiles = []
    for top in range(0, height - TILE_SIDE + 1, TILE_SIDE):
        for left in range(0, width - TILE_SIDE + 1, TILE_SIDE):
            tiles.append(pixels[top : top + TILE_SIDE, left : left + TILE_SIDE].copy())
    return tiles


def _generate_cover_tiles(images: list[Input]) -> Iterator[CoverTile]:
    for image_index, image in enumerate(images):
        metadata = read_image_metadata(image)
        width, height = metadata.size
        # Downscaling a JPEG by half removes its block artefacts.
        size = (width // 2, height // 2) if metadata.format == "JPEG" else (width, height)
        pixels = TaggedImage(read_srgb_pixels(image, apply_profile=False)[..., :3]).resize(size).color
        for tile in _split_into_tiles(pixels):
            yield CoverTile(tile, image_index)


def _measure_steganography(context: BenchmarkContext, covers: list[CoverTile]) -> Table:
    """Measure the detectability of --survive none and of the other methods, at each of their rates."""
    cover_feature_cache: dict[str, list[FloatArray | None]] = {}
    rows = []
    with warnings.catch_warnings(action="ignore"):  # conseal warns about flat covers.
        for method in list_methods(context):
            cache_key = method.name if method.is_reencoding else method.domain
            if cache_key not in cover_feature_cache:
                cover_feature_cache[cache_key] = [
                    _compute_features(_get_unmarked_image(method, cover)) for cover in covers
                ]
            for rate in method.rates:
                rows.append(_measure_method(context, method, rate, covers, cover_feature_cache[cache_key]))
    image_count = len({cover.image_index for cover in covers})
    return Table(
        "covert-payloads",
        "Detection at the level none",
        f"{len(covers)} covers of {TILE_SIDE}×{TILE_SIDE} from {image_count} photos, "
        f"in {FOLD_COUNT} folds that share no photo. "
        f"AUC, by bits a sample or a non-zero AC coefficient at quality {JPEG_QUALITY}. 0.5 is chance.",
        rows,
        Chart(series=("method",), values=DOMAINS, x="rate"),
    )


def _get_unmarked_image(method: EmbeddingMethod, cover: CoverTile) -> Pixels | JpegFile | None:
    if method.is_reencoding:
        return method.embed_bits(cover, 0)
    if method.domain == "JPEG":
        return cover.jpeg
    return cover.get_pixels(method.domain)


def _compute_features(image: Pixels | JpegFile | None) -> FloatArray | None:
    if image is None:
        return None
    if isinstance(image, JpegFile):
        return compute_jpeg_features(image)
    return compute_pixel_features(image)


def _measure_method(
    context: BenchmarkContext,
    method: EmbeddingMethod,
    rate: float,
    covers: list[CoverTile],
    features_by_cover: list[FloatArray | None],
) -> Row:
    tracked_covers = context.progress.track(f"{method.name}, {method.domain}, {rate}", covers, len(covers))
    pairs = []
    for cover, cover_features in zip(tracked_covers, features_by_cover, strict=True):
        stego = method.embed_bits(cover, cover.count_payload_bits(method.domain, rate))
        stego_features = _compute_features(stego)
        if cover_features is not None and stego_features is not None:
            pairs.append(FeaturePair(cover_features, stego_features, cover.image_index))
    row: Row = {"method": method.name, "rate": rate, "covers": len(pairs), **dict.fromkeys(DOMAINS)}
    if len(pairs) > 1:
        row[method.domain] = _compute_auc(pairs)
    return row


def _measure_watermarks(context: BenchmarkContext) -> Table:
    """Measure the detectability of the robust image levels, of an ordinary video's data and of a model."""
    pairs_by_mark = {}
    for level, payload_bytes in IMAGE_PAYLOAD_BYTES_BY_LEVEL.items():
        mark_name = f"--survive {level}, {payload_bytes} bytes"
        pairs_by_mark[mark_name] = _generate_image_pairs(context, level, payload_bytes)
    pairs_by_mark[f"an ordinary video, {VIDEO_PAYLOAD_BYTES:,} bytes"] = _generate_video_pairs(context)
    pairs_by_mark["a model's frames"] = _generate_model_pairs(context)

    rows: list[Row] = []
    for mark_name, pair_iterator in pairs_by_mark.items():
        pairs = list(pair_iterator)
        auc = _compute_auc(pairs) if _spans_several_folds(pair.group_index for pair in pairs) else None
        rows.append({"mark": mark_name, "tiles": len(pairs), "AUC": auc})
    return Table(
        "covert-others",
        "Detection of the other marks",
        "The detector for colour, on tiles. Folds share no photo, or no position in a frame.",
        rows,
    )


def _compute_tile_features(cover: Pixels, stego: Pixels) -> Iterator[tuple[FloatArray, FloatArray]]:
    for cover_tile, stego_tile in zip(_split_into_tiles(cover), _split_into_tiles(stego), strict=True):
        yield compute_pixel_features(cover_tile), compute_pixel_features(stego_tile)


def _generate_image_pairs(context: BenchmarkContext, level: str, payload_bytes: int) -> Iterator[FeaturePair]:
    eligible_images = [
        image
        for image in context.images
        if get_image_codecs()[level].get_payload_capacity(read_image_metadata(image).size) >= payload_bytes
    ]
    images = context.progress.track(level, eligible_images[:MAX_MARKED_IMAGE_COUNT], MAX_MARKED_IMAGE_COUNT)
    for image_index, image in enumerate(images):
        cover = read_srgb_pixels(image, apply_profile=False)[..., :3]
        payload = secrets.token_bytes(payload_bytes)
        output = io.BytesIO()
        image_embed(cover, payload, output, key=Key.new(), survive=level, device=str(context.device))
        for cover_features, stego_features in _compute_tile_features(cover, load_pixels(output)):
            yield FeaturePair(cover_features, stego_features, image_index)


def _generate_video_pairs(context: BenchmarkContext) -> Iterator[FeaturePair]:
    """Compare a video that carries a file with an unmarked video from the same encoder."""
    clip = context.prepare_clip(VIDEO_FRAME_COUNT)
    payload_path = context.allocate_path()
    payload_path.write_bytes(secrets.token_bytes(VIDEO_PAYLOAD_BYTES))
    stego_path = context.allocate_path(".mp4")
    video_embed(clip.path, stego_path, attach=payload_path, key=Key.new())

    cover_path = context.allocate_path(".mp4")
    frames = clip.video.read_timed_frames("planes")
    write_timed_frames(cover_path, MP4, frames, clip.size, clip.video.probe_playback(), [], NO_PROGRESS)
    cover_video = open_video(Input(cover_path), NO_PROGRESS)
    stego_video = open_video(Input(stego_path), NO_PROGRESS)
    yield from _generate_frame_pairs(cover_video, stego_video)


def _generate_model_pairs(context: BenchmarkContext) -> Iterator[FeaturePair]:
    """Compare the renderings of a model before and after an image is hidden in each frame."""
    clip = context.prepare_clip(SAMPLED_FRAME_COUNT)
    clean_path = context.allocate_path(".safetensors")
    stego_path = context.allocate_path(".safetensors")
    settings = Settings(device=str(context.device))
    fit(clip.path, clean_path, settings=settings)
    image_directory = context.write_random_crops(clip.frame_count, HIDDEN_IMAGE_SIDE)
    embed(clean_path, image_directory, stego_path, settings=settings)
    cover_video = ModelVideo(Input(clean_path), context.device)
    stego_video = ModelVideo(Input(stego_path), context.device)
    yield from _generate_frame_pairs(cover_video, stego_video)


def _generate_frame_pairs(cover_video: Video, stego_video: Video) -> Iterator[FeaturePair]:
    """Yield the tiles of evenly spaced frames, grouped by their position in the frame."""
    stride = max(1, cover_video.metadata.frame_count // SAMPLED_FRAME_COUNT)

    def is_sampled(frame_index: int) -> bool:
        return frame_index % stride == 0

    frame_pairs = zip(cover_video.read_frames(is_sampled), stego_video.read_frames(is_sampled), strict=True)
    for cover_frame, stego_frame in frame_pairs:
        tile_features = _compute_tile_features(cover_frame, stego_frame)
        for tile_index, (cover_features, stego_features) in enumerate(tile_features):
            yield FeaturePair(cover_features, stego_features, tile_index)
