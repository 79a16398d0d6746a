"""Local features for reference retrieval: SIFT, with each descriptor hashed to 128 bits."""

import struct
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from stegacli.coding.dct import compute_dct_basis
from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.crypto.stream import KeyedStream
from stegacli.media.image.image_io import limit_size
from stegacli.schemes.fingerprint.planes import Plane, get_plane_size, resize_plane
from stegacli.schemes.fingerprint.reference import Reference

# Positions and sizes are in units of 1/COORDINATE_SCALE of the image's long side, and angles in units of
# 1/ANGLE_SCALE of a full rotation.
FEATURE_DTYPE = np.dtype([("bits", "<u8", 2), ("x", "<u2"), ("y", "<u2"), ("size", "<u2"), ("angle", "u1")])
COORDINATE_SCALE = 4096
ANGLE_SCALE = 256
DESCRIPTOR_LENGTH = 128
THUMBNAIL_SIZE = (12, 12)
THUMBNAIL_PIXEL_COUNT = THUMBNAIL_SIZE[0] * THUMBNAIL_SIZE[1]
KEYFRAME_INTERVAL_SECONDS = 0.5
KEYFRAME_HEADER = struct.Struct("<II")  # the frame index and the feature count
# The `max_side` and `max_feature_count` arguments of `extract_features` for a reference.
IMAGE_FEATURE_LIMITS = (512, 700)
VIDEO_FEATURE_LIMITS = (400, 250)
# Features are distributed over a grid, so that any crop contains some.
GRID_CELLS_PER_SIDE = 6

# A descriptor is 4×4 histograms of 8 orientations. In its cosine basis, these coefficients have the highest
# variance and the lowest correlation. They give the first 16 bits: the visual word, which keys the index.
WORD_BASIS_INDICES = [1, 9, 2, 5, 25, 37, 17, 6, 10, 69, 34, 8, 45, 13, 38, 41]
# The mean descriptor of natural images, by index in the same basis.
MEAN_COEFFICIENTS = {
    0: 0.75, 1: 0.11, 2: 0.17, 3: 0.04, 4: 0.04, 16: -0.11, 17: -0.1, 18: -0.05, 45: 0.04, 64: -0.07,
}  # fmt: skip
# Reorders a descriptor into that of the same keypoint in the mirrored image.
MIRROR_PERMUTATION = np.arange(DESCRIPTOR_LENGTH).reshape(4, 4, 8)[::-1, :, -np.arange(8) % 8].ravel()


@dataclass(frozen=True)
class LocalFeatures:
    """The unquantised features of one image."""

    keypoints: FloatArray  # (count, 4): x, y, size and angle, in the units of FEATURE_DTYPE
    projections: FloatArray  # (count, DESCRIPTOR_LENGTH); their signs are the hash bits
    thumbnail: NDArray[np.uint8]

    def pack_features(self) -> NDArray[np.void]:
        """Return the features quantised to FEATURE_DTYPE."""
        features = np.zeros(len(self.keypoints), FEATURE_DTYPE)
        features["bits"] = pack_sign_bits(self.projections)
        for field_name, values in zip(("x", "y", "size", "angle"), self.keypoints.T, strict=True):
            features[field_name] = np.rint(values).astype(np.int64)
        return features


@dataclass(frozen=True)
class KeyframeFeatures:
    """The stored features of one frame of a reference."""

    frame_index: int
    thumbnail: NDArray[np.uint8]
    features: NDArray[np.void]  # of FEATURE_DTYPE

    def __bytes__(self) -> bytes:
        header = KEYFRAME_HEADER.pack(self.frame_index, len(self.features))
        return header + self.thumbnail.tobytes() + self.features.tobytes()


def parse_keyframes(data: bytes) -> list[KeyframeFeatures]:
    """Parse a concatenation of serialised keyframes. Their arrays are views of `data`."""
    keyframes = []
    offset = 0
    while offset < len(data):
        frame_index, feature_count = KEYFRAME_HEADER.unpack_from(data, offset)
        offset += KEYFRAME_HEADER.size
        thumbnail = np.frombuffer(data, np.uint8, THUMBNAIL_PIXEL_COUNT, offset).reshape(THUMBNAIL_SIZE)
        offset += thumbnail.nbytes
        features = np.frombuffer(data, FEATURE_DTYPE, feature_count, offset)
        offset += features.nbytes
        keyframes.append(KeyframeFeatures(frame_index, thumbnail, features))
    return keyframes


def compute_keyframes(reference: Reference) -> list[KeyframeFeatures]:
    """Extract the features of the first frame in each KEYFRAME_INTERVAL_SECONDS of `reference`."""
    limits = VIDEO_FEATURE_LIMITS if reference.is_video else IMAGE_FEATURE_LIMITS
    _, frame_indices = np.unique(reference.frame_times // KEYFRAME_INTERVAL_SECONDS, return_index=True)
    keyframes = []
    for frame_index in frame_indices.tolist():
        features, _ = extract_features(reference.get_luma(frame_index), *limits)
        keyframes.append(KeyframeFeatures(frame_index, features.thumbnail, features.pack_features()))
    return keyframes


def extract_features(
    luma: Plane, max_side: int, max_feature_count: int
) -> tuple[LocalFeatures, LocalFeatures]:
    """Return the features of `luma` and those of its mirror image, in order of decreasing priority.

    Detection runs with a long side of `max_side` pixels, or at twice the size of `luma` if that is smaller.
    """
    width, height = get_plane_size(luma)
    resized_luma = resize_plane(luma, limit_size((2 * width, 2 * height), max_side))
    detections, descriptors = _detect_sift(resized_luma)
    sizes, angles_degrees, responses = detections[:, 2:].T
    relative_positions = (detections[:, :2] + 0.5) / get_plane_size(resized_luma)
    selected = _rank_keypoints(relative_positions, responses * np.sqrt(sizes))[:max_feature_count]

    extent = np.array([width, height]) * COORDINATE_SCALE / max(width, height)
    keypoints = np.column_stack(
        [
            relative_positions[selected] * extent,
            sizes[selected] * COORDINATE_SCALE / max(resized_luma.shape),
            angles_degrees[selected] * ANGLE_SCALE / 360,
        ]
    ).astype(np.float32)
    mirrored_keypoints = (keypoints * (-1, 1, 1, -1) + (extent[0], 0, 0, ANGLE_SCALE // 2)).astype(np.float32)

    histograms = descriptors[selected]
    root_descriptors = np.sqrt(histograms / (histograms.sum(1, keepdims=True) + 1e-6))  # RootSIFT
    mean, projection = _build_projection()
    projections = (root_descriptors - mean) @ projection
    mirrored_projections = (root_descriptors[:, MIRROR_PERMUTATION] - mean) @ projection

    thumbnail = resize_plane(resized_luma, THUMBNAIL_SIZE)
    return (
        LocalFeatures(keypoints, projections, thumbnail),
        LocalFeatures(mirrored_keypoints, mirrored_projections, thumbnail[:, ::-1]),
    )


def pack_sign_bits(projections: FloatArray) -> NDArray[np.uint64]:
    """Pack the signs of `projections`, of shape (count, 128), into an array of shape (count, 2)."""
    is_positive = np.ascontiguousarray(projections) > 0
    return np.packbits(is_positive, axis=1, bitorder="little").view("<u8")


def _detect_sift(luma: Plane) -> tuple[FloatArray, FloatArray]:
    """Return the keypoints of `luma`, as rows of x, y, size, angle and response, and their descriptors."""
    sift = cv2.SIFT.create(contrastThreshold=0.008, enable_precise_upscale=True)
    normalized_luma = cv2.normalize(luma, luma.copy(), 0, 255, cv2.NORM_MINMAX)
    keypoints, descriptors = sift.detectAndCompute(normalized_luma, None)
    if not keypoints:
        return np.zeros((0, 5), np.float32), np.zeros((0, DESCRIPTOR_LENGTH), np.float32)
    rows = [(*keypoint.pt, keypoint.size, keypoint.angle, keypoint.response) for keypoint in keypoints]
    return np.array(rows, np.float32), np.asarray(descriptors, np.float32)


def _rank_keypoints(relative_positions: FloatArray, strengths: FloatArray) -> NDArray[np.intp]:
    """Return the keypoint indices by decreasing strength, discounted by the rank within each grid cell."""
    cell_indices = (relative_positions * GRID_CELLS_PER_SIDE).astype(np.int64) @ (1, GRID_CELLS_PER_SIDE)
    order = np.lexsort((-strengths, cell_indices))
    sorted_cell_indices = cell_indices[order]
    ranks_in_cell = np.arange(len(order)) - np.searchsorted(sorted_cell_indices, sorted_cell_indices)
    costs = (ranks_in_cell + 3) / np.sqrt(strengths[order])
    return order[np.argsort(costs, kind="stable")]


@cache
def _build_projection() -> tuple[FloatArray, FloatArray]:
    """Return the mean descriptor and the hashing matrix: the word's basis vectors, then random vectors."""
    orientations = np.arange(8) * np.pi / 4
    cosines = [np.cos(frequency * orientations) for frequency in range(5)]
    sines = [np.sin(frequency * orientations) for frequency in (1, 2, 3)]
    orientation_basis = np.array(cosines + sines)
    orientation_basis /= np.linalg.norm(orientation_basis, axis=1)[:, None]
    spatial_basis = np.kron(compute_dct_basis(4), compute_dct_basis(4))
    basis = np.kron(spatial_basis, orientation_basis)
    mean = np.array(list(MEAN_COEFFICIENTS.values())) @ basis[list(MEAN_COEFFICIENTS)]

    random_vector_count = DESCRIPTOR_LENGTH - len(WORD_BASIS_INDICES)
    signs = KeyedStream(bytes(32), "receipt features 1").draw_signs(random_vector_count * DESCRIPTOR_LENGTH)
    random_vectors = signs.reshape(random_vector_count, DESCRIPTOR_LENGTH) / DESCRIPTOR_LENGTH**0.5
    projection = np.vstack([basis[WORD_BASIS_INDICES], random_vectors]).T
    return mean.astype(np.float32), projection.astype(np.float32)
