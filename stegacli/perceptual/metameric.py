"""The metameric loss (Walton et al., 2022): pixel error in the fovea, local statistics in the periphery."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from stegacli.errors import InputError
from stegacli.media.image.image_io import composite_on_white
from stegacli.media.image.in_memory import ImageLike, load_pixel_pair
from stegacli.training.resizing import resize_planes

Gaze = tuple[float, float]  # (x, y) from the top left corner, as fractions of the width and the height

DISPLAY_WIDTH_METRES = 0.2
VIEWING_DISTANCE_METRES = 0.7
# At an eccentricity of e radians, the pooling region subtends POOLING_COEFFICIENT * e ** 2 radians.
POOLING_COEFFICIENT = 0.2
PYRAMID_LEVEL_COUNT = 4
MIN_IMAGE_SIDE = 32
FOVEA_WEIGHT = 20
LUMA_WEIGHTS = (0.299, 0.587, 0.114)

# Simoncelli's first-order steerable pyramid, truncated to 5×5. Each filter is given by its top left quadrant.
HIGH_PASS = ((0.01706, 0.01095, -0.0059), (0.01095, -0.07841, -0.15628), (-0.0059, -0.15628, 0.72826))
LOW_PASS = ((-0.00806, -0.04304, -0.03765), (-0.04304, 0.05002, 0.20684), (-0.03765, 0.20684, 0.49967))
BAND_PASS = ((-0.02382, -0.01837, 0.0), (-0.05375, 0.12657, 0.0), (-0.02076, 0.29962, 0.0))
# The low-pass filter between pyramid levels is 13×13.
DOWNSAMPLING_FILTER = (
    (0.0015, 0.0022, 0.0039, 0.0032, 0.0043, 0.0023, 0.0006),
    (0.0022, 0.0033, 0.0033, -0.0018, -0.0077, -0.0094, -0.0100),
    (0.0039, 0.0033, -0.0037, -0.0131, -0.0196, -0.0182, -0.0171),
    (0.0032, -0.0018, -0.0131, -0.0210, -0.0115, 0.0041, 0.0149),
    (0.0043, -0.0077, -0.0196, -0.0115, 0.0227, 0.0707, 0.0940),
    (0.0023, -0.0094, -0.0182, 0.0041, 0.0707, 0.1501, 0.1842),
    (0.0006, -0.0100, -0.0171, 0.0149, 0.0940, 0.1842, 0.2202),
)
# A sum of this many separable filters approximates DOWNSAMPLING_FILTER, and is much faster.
DOWNSAMPLING_RANK = 3


class MetamericLoss:
    """The loss against one batch of `targets`, for a viewer who looks at the nearest of `gazes`.

    Images have shape (batch, 3, height, width), values from 0 to 1, and sides of at least 32 pixels.
    """

    def __init__(self, targets: Tensor, gazes: Sequence[Gaze] = ((0.5, 0.5),)) -> None:
        height, width = targets.shape[-2:]
        device = targets.device
        self._targets = targets
        level_shapes = [
            (math.ceil(height / 2**level), math.ceil(width / 2**level))
            for level in range(PYRAMID_LEVEL_COUNT + 1)
        ]
        self.fovea = compute_fovea_mask((height, width), gazes).to(device)
        self._periphery_masks = [resize_planes(1 - self.fovea, shape, "area") for shape in level_shapes]
        self._mipmap_weights = [
            _compute_mipmap_weights(_compute_pooling_levels(shape, gazes).to(device))
            for shape in level_shapes[:PYRAMID_LEVEL_COUNT]
        ]

        self._input_filters = torch.stack([_expand_quadrant(HIGH_PASS), _expand_quadrant(LOW_PASS)]).to(
            device
        )
        band_pass = _expand_quadrant(BAND_PASS, x_sign=-1)
        self._oriented_filters = torch.stack([band_pass, -band_pass.T]).to(device)
        y_vectors, singular_values, x_vectors = torch.linalg.svd(_expand_quadrant(DOWNSAMPLING_FILTER))
        self._x_downsampling_filters = x_vectors[:DOWNSAMPLING_RANK, None, None].to(device)
        y_filters = (y_vectors * singular_values).T
        self._y_downsampling_filters = y_filters[None, :DOWNSAMPLING_RANK, :, None].to(device)

        with torch.no_grad():
            self._target_statistics = [statistics for _, statistics in self._iterate_statistics(targets)]

    def __call__(self, pictures: Tensor) -> Tensor:
        """Return the loss of each image in `pictures`."""
        return self.periphery(pictures) + compute_fovea_loss(pictures - self._targets, self.fovea)

    def periphery(self, pictures: Tensor) -> Tensor:
        """Return the peripheral term of the loss of each image in `pictures`."""
        total = pictures.new_zeros(len(pictures))
        channel_count = 0
        for (mask, actual), expected in zip(
            self._iterate_statistics(pictures), self._target_statistics, strict=True
        ):
            total = total + ((actual - expected) * mask).square().mean((2, 3)).sum(1)
            channel_count += actual.shape[1]
        return total / channel_count

    def _iterate_statistics(self, images: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the pooled means and standard deviations of each level, and then the low-pass residual.

        Each is preceded by the periphery mask of its level.
        """
        filtered = _apply_filters(_convert_to_ycrcb(images), self._input_filters)
        high_pass, low_pass = filtered.unflatten(1, (3, 2)).unbind(2)
        for level in range(PYRAMID_LEVEL_COUNT):
            bands = _apply_filters(low_pass, self._oriented_filters)
            if level == 0:
                bands = torch.cat([high_pass, bands], 1)
            means, mean_squares = (
                _pool_bands(moment, self._mipmap_weights[level]) for moment in (bands, bands.square())
            )
            yield self._periphery_masks[level], means
            yield self._periphery_masks[level], (mean_squares - means.square()).clamp_min(1e-7).sqrt()
            low_pass = self._downsample_planes(low_pass)
        yield self._periphery_masks[PYRAMID_LEVEL_COUNT], low_pass

    def _downsample_planes(self, planes: Tensor) -> Tensor:
        """Low-pass filter `planes` with reflected borders, and keep every second sample."""
        radius = len(DOWNSAMPLING_FILTER) - 1
        for axis in (2, 3):
            last_index = planes.shape[axis] - 1
            indexes = torch.arange(-radius, last_index + 1 + radius, device=planes.device)
            reflected_indexes = last_index - (indexes % (2 * last_index) - last_index).abs()
            planes = planes.index_select(axis, reflected_indexes)
        rows = functional.conv2d(planes.flatten(0, 1)[:, None], self._x_downsampling_filters, stride=(1, 2))
        return functional.conv2d(rows, self._y_downsampling_filters, stride=(2, 1))[:, 0].unflatten(
            0, (-1, 3)
        )


def metameric_loss(picture: ImageLike, reference: ImageLike, gaze: Sequence[Gaze] = ((0.5, 0.5),)) -> float:
    """Return the metameric loss of `picture` against `reference`, for a viewer who looks at `gaze`.

    `MetamericLoss` computes the same for tensors, with gradients.
    """
    image_batch, reference_batch = (
        torch.tensor(composite_on_white(pixels).copy()).permute(2, 0, 1)[None] / 255
        for pixels in load_pixel_pair(picture, reference)
    )
    height, width = image_batch.shape[2:]
    if min(height, width) < MIN_IMAGE_SIDE:
        raise InputError(
            f"the images are {width}×{height}, with a side under {MIN_IMAGE_SIDE} pixels",
            "Use larger images.",
        )
    return MetamericLoss(reference_batch, gaze)(image_batch).item()


def compute_fovea_mask(shape: tuple[int, int], gazes: Sequence[Gaze]) -> Tensor:
    """Return a mask of shape (1, 1, *`shape`) that is 1 at each gaze point and falls to 0 away from them."""
    pooling_levels = _compute_pooling_levels(shape, gazes)
    return (1 - pooling_levels / pooling_levels.max().clamp_min(1e-6)) ** 10


def compute_fovea_loss(change: Tensor, fovea_mask: Tensor) -> Tensor:
    """Return the foveal term of the loss for each difference image in `change`."""
    return FOVEA_WEIGHT * (fovea_mask * _convert_to_ycrcb(change, chroma_offset=0)).square().mean((1, 2, 3))


def _convert_to_ycrcb(images: Tensor, chroma_offset: float = 0.5) -> Tensor:
    red, green, blue = images.unbind(1)
    luma = LUMA_WEIGHTS[0] * red + LUMA_WEIGHTS[1] * green + LUMA_WEIGHTS[2] * blue
    return torch.stack([luma, chroma_offset + 0.713 * (red - luma), chroma_offset + 0.564 * (blue - luma)], 1)


def _compute_pooling_levels(shape: tuple[int, int], gazes: Sequence[Gaze]) -> Tensor:
    """Return log2 of each pixel's pooling size in pixels, at least 0, for the nearest of `gazes`."""
    row_count, column_count = shape
    height_metres = DISPLAY_WIDTH_METRES * row_count / column_count
    y_metres, x_metres = torch.meshgrid(
        torch.linspace(-0.5, 0.5, row_count) * height_metres,
        torch.linspace(-0.5, 0.5, column_count) * DISPLAY_WIDTH_METRES,
        indexing="ij",
    )
    rays = torch.stack([x_metres, y_metres, torch.full_like(y_metres, VIEWING_DISTANCE_METRES)], -1)
    ray_lengths = rays.norm(dim=-1)
    gaze_rays = torch.tensor(
        [
            ((x - 0.5) * DISPLAY_WIDTH_METRES, (y - 0.5) * height_metres, VIEWING_DISTANCE_METRES)
            for x, y in gazes
        ]
    )
    eccentricity_cosines = (rays @ functional.normalize(gaze_rays).T).amax(-1) / ray_lengths
    half_angles = POOLING_COEFFICIENT * eccentricity_cosines.clamp(-1, 1).acos() ** 2 / 2
    # A pooling region is a cone, which intersects the display in an ellipse.
    incidence_angles = (VIEWING_DISTANCE_METRES / ray_lengths).clamp(max=1).acos()
    major_axes = VIEWING_DISTANCE_METRES * (
        (incidence_angles + half_angles).tan() - (incidence_angles - half_angles).tan()
    )
    minor_axes = 2 * ray_lengths * half_angles.tan()
    pooling_sizes = (
        (torch.pi / 4 * major_axes * minor_axes).abs().sqrt() * column_count / DISPLAY_WIDTH_METRES
    )
    return pooling_sizes.clamp(1, min(shape)).log2()[None, None]


def _compute_mipmap_weights(pooling_levels: Tensor) -> list[Tensor]:
    """Return the weights of each mipmap level. A pixel interpolates the two nearest to its pooling level."""
    level_count = int(pooling_levels.max().ceil()) + 1
    return [(1 - (pooling_levels - level).abs()).clamp_min(0) for level in range(level_count)]


def _pool_bands(bands: Tensor, mipmap_weights: list[Tensor]) -> Tensor:
    pooled = bands * mipmap_weights[0]
    mipmap = bands
    for weights in mipmap_weights[1:]:
        mipmap = functional.avg_pool2d(mipmap, 2, ceil_mode=True)
        pooled.addcmul_(weights, functional.interpolate(mipmap, bands.shape[-2:], mode="bilinear"))
    return pooled


def _apply_filters(planes: Tensor, filters: Tensor) -> Tensor:
    """Convolve each of the three `planes` with each of the 5×5 `filters`.

    The kernel is block diagonal, because a grouped convolution is far slower on a large image.
    """
    padded = functional.pad(planes, (2, 2, 2, 2), "reflect")
    kernels = torch.einsum("ab,fhw->afbhw", torch.eye(3, device=filters.device), filters).flatten(0, 1)
    return functional.conv2d(padded, kernels)


def _expand_quadrant(quadrant: tuple[tuple[float, ...], ...], x_sign: int = 1) -> Tensor:
    """Return the filter with this top left `quadrant`: symmetric in y, and in x up to `x_sign`."""
    left_half = torch.tensor(quadrant + quadrant[-2::-1])
    return torch.cat([left_half, x_sign * left_half.flip(1)[:, 1:]], 1)
