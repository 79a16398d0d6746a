"""Registration of a suspect frame with a reference frame, by content alone: RANSAC on features, then ECC.

No code here may use a pattern. Otherwise the homography could be chosen to inflate the score.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import cv2
import numpy as np
from numpy.typing import NDArray

from stegacli.media.image.image_io import Size, limit_size
from stegacli.schemes.fingerprint.features import (
    COORDINATE_SCALE,
    DESCRIPTOR_LENGTH,
    KeyframeFeatures,
    LocalFeatures,
)
from stegacli.schemes.fingerprint.planes import Plane, blur_plane, downsample_plane, get_plane_size

# Maps a position in the reference to one in the suspect, each as fractions of the width and the height.
Homography = NDArray[np.float64]

IDENTITY_HOMOGRAPHY = np.eye(3)
MIRROR_HOMOGRAPHY = np.array([[-1.0, 0, 1], [0, 1, 0], [0, 0, 1]])
UNIT_SQUARE_CORNERS = [[0, 1, 0, 1], [0, 0, 1, 1], [1, 1, 1, 1]]  # as homogeneous column vectors
# A feature match must be nearer than this fraction of the distance to the second nearest feature.
MAX_DISTANCE_RATIO = 0.85
MIN_INLIERS = 6
# With fewer feature matches than this, only a similarity transform is fitted.
MIN_PERSPECTIVE_MATCHES = 13
REPROJECTION_THRESHOLD = 0.008  # as a fraction of the suspect's long side
ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 1e-3)
MAX_COARSE_SIDE = 160
MIN_RESAMPLED_SIDE = 8
TEXT_LINE_FILTER_WIDTH = 21
MIN_VISIBLE_PIXELS = 400


class SuspectFrame:
    """The luma of one frame of the suspect."""

    def __init__(self, luma: Plane) -> None:
        self.luma = luma
        self.size = get_plane_size(luma)
        self._get_downsampled_luma = lru_cache(4)(partial(downsample_plane, luma))

    def warp_to_reference(self, homography: Homography, size: Size) -> tuple[Plane, Plane]:
        """Warp the frame onto a reference of `size`.

        Return the warped luma, and a visibility mask that is 1 wherever the suspect covers the reference.
        """
        from_reference_pixels = np.linalg.inv(_create_pixel_transform(size))
        magnification = _compute_magnification(
            _create_pixel_transform(self.size) @ homography @ from_reference_pixels, self.size
        )
        # Warping does not antialias, so the suspect is first downsampled to within twice the output's scale.
        downsampling_factor = 2 ** (np.floor(4 * np.log2(max(1, magnification / 1.4))) / 4)
        max_side = max(MIN_RESAMPLED_SIDE, round(max(self.size) / downsampling_factor))
        luma = self._get_downsampled_luma(limit_size(self.size, max_side))

        matrix = _create_pixel_transform(get_plane_size(luma)) @ homography @ from_reference_pixels
        warped_luma = cv2.warpPerspective(
            luma, matrix, size, flags=cv2.WARP_INVERSE_MAP | cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
        )
        coverage = cv2.warpPerspective(
            np.ones(luma.shape, np.uint8), matrix, size, flags=cv2.WARP_INVERSE_MAP
        )
        visibility = cv2.erode(coverage, np.ones((3, 3), np.uint8)).astype(np.float32)
        return warped_luma, visibility


@dataclass(frozen=True)
class ReferenceFrame:
    """One frame of a reference, at one of the resolutions at which it is compared."""

    luma: Plane

    @cached_property
    def edges(self) -> Plane:
        return compute_edges(self.luma)

    def correlate_edges(self, suspect_edges: Plane, visibility: Plane) -> float:
        """Return the normalised correlation of `edges` and `suspect_edges` over the visible area.

        It is invariant to tone curves and to brightness gradients.
        """
        if visibility.sum() < MIN_VISIBLE_PIXELS:
            return 0.0
        reference_vector = (self.edges * visibility).ravel()
        suspect_vector = (suspect_edges * visibility).ravel()
        energy_product = (reference_vector @ reference_vector) * (suspect_vector @ suspect_vector)
        return float(reference_vector @ suspect_vector / np.sqrt(energy_product + 1))

    def compute_similarity(self, suspect: SuspectFrame, homography: Homography) -> float:
        """Return the edge correlation of this frame with `suspect`, warped by `homography`."""
        warped_luma, visibility = suspect.warp_to_reference(homography, get_plane_size(self.luma))
        return self.correlate_edges(compute_edges(warped_luma), visibility)

    def refine_homography(
        self, suspect: SuspectFrame, homography: Homography, motion_type: int
    ) -> tuple[float, Homography]:
        """Refine `homography` by ECC with OpenCV's `motion_type`. Return the similarity and the homography.

        The input `homography` is returned unless the refined one has a higher similarity.
        """
        warped_luma, visibility = suspect.warp_to_reference(homography, get_plane_size(self.luma))
        suspect_edges = compute_edges(warped_luma)
        similarity = self.correlate_edges(suspect_edges, visibility)
        with suppress(cv2.error):  # ECC did not converge
            refined_homography = self._run_ecc(suspect_edges, visibility, homography, motion_type)
            if is_plausible_homography(refined_homography):
                refined_similarity = self.compute_similarity(suspect, refined_homography)
                if refined_similarity > similarity:
                    return refined_similarity, refined_homography
        return similarity, homography

    def _run_ecc(
        self, suspect_edges: Plane, visibility: Plane, homography: Homography, motion_type: int
    ) -> Homography:
        """Return `homography` with the correction that ECC finds in the bounding box of the visible area."""
        mask = visibility.astype(np.uint8)
        left, top, width, height = cv2.boundingRect(mask)
        box = np.s_[top : top + height, left : left + width]
        row_count = 3 if motion_type == cv2.MOTION_HOMOGRAPHY else 2
        initial_warp = np.eye(row_count, 3, dtype=np.float32)
        _, warp = cv2.findTransformECC(
            self.edges[box], suspect_edges[box], initial_warp, motion_type, ECC_CRITERIA, mask[box], 1
        )
        correction = np.eye(3, dtype=np.float32)
        correction[:row_count] = warp
        box_translation = np.array([[1, 0, -left], [0, 1, -top], [0, 0, 1]])
        to_box_pixels = box_translation @ _create_pixel_transform(get_plane_size(self.luma))
        return homography @ np.linalg.inv(to_box_pixels) @ correction @ to_box_pixels


def compute_edges(luma: Plane) -> Plane:
    """Return the band-pass detail of `luma`, with its local contrast normalised."""
    detail = blur_plane(luma, 0.7) - blur_plane(luma, 2)
    # Horizontal structure is removed. Otherwise any two pages would correlate through their lines of text.
    detail -= cv2.blur(detail, (TEXT_LINE_FILTER_WIDTH, 1))
    return detail / np.sqrt(cv2.blur(np.square(detail), (9, 9)) + 1)


def get_coarse_size(size: Size) -> Size:
    width, height = limit_size(size, MAX_COARSE_SIDE)
    return max(MIN_RESAMPLED_SIDE, width), max(MIN_RESAMPLED_SIDE, height)


def estimate_homography(
    query: LocalFeatures, suspect_size: Size, keyframe: KeyframeFeatures, reference_size: Size
) -> tuple[int, Homography] | None:
    """Fit a homography to the features that `query` and `keyframe` share.

    Return the inlier count and the homography, or None if no plausible one has MIN_INLIERS inliers.
    """
    if min(len(keyframe.features), len(query.keypoints)) < MIN_INLIERS:
        return None
    reference_points, suspect_points = _match_keypoints(query, keyframe)
    if len(reference_points) < MIN_INLIERS:
        return None
    # The points are in fractions of the long side, but a Homography uses fractions of each side.
    to_suspect_fractions = np.diag([*(max(suspect_size) / side for side in suspect_size), 1])
    from_reference_fractions = np.diag([*(side / max(reference_size) for side in reference_size), 1])
    for inlier_count, matrix in _fit_transforms(reference_points, suspect_points):
        homography = to_suspect_fractions @ matrix @ from_reference_fractions
        if inlier_count >= MIN_INLIERS and is_plausible_homography(homography):
            return inlier_count, homography
    return None


def is_plausible_homography(homography: Homography) -> bool:
    """Return whether `homography` is non-degenerate, and keeps the reference on one side of the horizon."""
    corner_depths = homography[2] @ UNIT_SQUARE_CORNERS
    if not np.isfinite(homography).all() or corner_depths.min() * corner_depths.max() <= 0:
        return False
    normalized_homography = homography / corner_depths.mean()
    max_scale, min_scale = np.linalg.svd(normalized_homography[:2, :2], compute_uv=False)
    return bool(min_scale > 0.02 and max_scale < 30 and abs(np.linalg.det(normalized_homography)) > 1e-4)


def warp_image_to_reference(image: Plane, homography: Homography, size: Size) -> tuple[Plane, Plane]:
    """Warp the colour `image` onto a reference of `size`, for display.

    Return the uint8 pixels, and a boolean visibility mask of shape (height, width, 1).
    """
    warped_channels = []
    for channel in np.moveaxis(image, 2, 0):
        frame = SuspectFrame(np.ascontiguousarray(channel))
        warped_channel, visibility = frame.warp_to_reference(homography, size)
        warped_channels.append(warped_channel)
    pixels = np.dstack(warped_channels).round().clip(0, 255).astype(np.uint8)
    return pixels, visibility[..., None] > 0


def _match_keypoints(
    query: LocalFeatures, keyframe: KeyframeFeatures
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the reference and suspect positions of the mutual nearest neighbours that pass the ratio test.

    Both have shape (count, 2), in fractions of the long side.
    """
    features = keyframe.features
    bits = np.unpackbits(np.ascontiguousarray(features["bits"]).view(np.uint8), axis=1, bitorder="little")
    stored_directions = (2 * bits.T.astype(np.float32) - 1) / np.float32(DESCRIPTOR_LENGTH**0.5)
    query_directions = query.projections / np.linalg.norm(query.projections, axis=1, keepdims=True)
    # The stored side is binarised, so the cosine is well below 1 even for identical descriptors.
    distances = 1 - query_directions @ stored_directions / 0.85

    query_indices = np.arange(len(distances))
    nearest_indices = distances.argmin(1)
    nearest_distances = distances[query_indices, nearest_indices]
    is_mutual = distances.argmin(0)[nearest_indices] == query_indices
    distances[query_indices, nearest_indices] = np.inf
    second_nearest_distances = distances.min(1)
    is_match = is_mutual & (nearest_distances < MAX_DISTANCE_RATIO * second_nearest_distances)

    stored_positions = np.column_stack([features["x"], features["y"]])
    reference_points = stored_positions[nearest_indices[is_match]] / COORDINATE_SCALE
    suspect_points = query.keypoints[is_match, :2].astype(np.float64) / COORDINATE_SCALE
    return reference_points, suspect_points


def _fit_transforms(
    reference_points: NDArray[np.float64], suspect_points: NDArray[np.float64]
) -> list[tuple[int, NDArray[np.float64]]]:
    """Fit a similarity and a perspective transform. Return (inlier count, matrix), the best first."""
    transforms = []
    similarity_inlier_count = 0
    similarity_matrix, is_inlier = cv2.estimateAffinePartial2D(
        reference_points, suspect_points, ransacReprojThreshold=REPROJECTION_THRESHOLD
    )
    if similarity_matrix is not None:
        similarity_inlier_count = int(is_inlier.sum())
        transforms.append((similarity_inlier_count, np.vstack([similarity_matrix, (0, 0, 1)])))
    if len(reference_points) >= MIN_PERSPECTIVE_MATCHES:
        perspective_matrix, is_inlier = cv2.findHomography(
            reference_points, suspect_points, cv2.USAC_DEFAULT, REPROJECTION_THRESHOLD, maxIters=300
        )
        # A perspective transform has twice the degrees of freedom, so it needs clearly more inliers.
        if perspective_matrix is not None and is_inlier.sum() >= 1.2 * similarity_inlier_count + 5:
            transforms.insert(0, (int(is_inlier.sum()), perspective_matrix))
    return transforms


def _create_pixel_transform(size: Size) -> NDArray[np.float64]:
    """Return the matrix that maps fractions of `size` to pixel coordinates."""
    width, height = size
    return np.array([[width, 0, -0.5], [0, height, -0.5], [0, 0, 1]])


def _compute_magnification(matrix: NDArray[np.float64], target_size: Size) -> float:
    """Return the linear scale factor of `matrix` at the centre of its target image."""
    width, height = target_size
    inverse_depth = np.linalg.inv(matrix)[2] @ (width / 2, height / 2, 1)
    return float(np.sqrt(abs(np.linalg.det(matrix) * inverse_depth**3)).clip(1e-3, 1e3))
