"""Image quality metrics on 8-bit samples."""

import math

import numpy as np

from stegacli.media.image.image_io import Pixels
from stegacli.media.image.in_memory import ImageLike, load_pixel_pair

IDENTICAL_PSNR_DB = 100.0  # reported for identical images, because JSON has no infinity
PATCH_SIZE = 64
SSIM_WINDOW_SIZE = 11
SSIM_WINDOW_SIGMA = 1.5
SSIM_K1 = 0.01
SSIM_K2 = 0.03
# Images are processed in chunks of rows, which bounds the size of the float32 temporaries.
SSIM_CHUNK_ROWS = 96
MSE_CHUNK_ROWS = 256


def convert_psnr_to_mse(psnr_db: float) -> float:
    return 255**2 * math.pow(10, -psnr_db / 10)


def convert_mse_to_psnr(mse: float) -> float:
    """Return the PSNR in dB, capped at IDENTICAL_PSNR_DB."""
    return 10 * math.log10(255**2 / max(mse, convert_psnr_to_mse(IDENTICAL_PSNR_DB)))


def compute_mse(first: Pixels, second: Pixels) -> float:
    chunks = (np.s_[top : top + MSE_CHUNK_ROWS] for top in range(0, len(first), MSE_CHUNK_ROWS))
    return sum(_sum_squared_errors(first[rows], second[rows]) for rows in chunks) / first.size


def compute_frame_and_worst_patch_mse(first: Pixels, second: Pixels) -> tuple[float, float]:
    """Return the MSE of the frame, and the highest MSE of any patch. Patches overlap by half."""
    import cv2

    squared_errors = cv2.absdiff(first, second).astype(np.float32)
    squared_errors *= squared_errors
    # A cell is half a patch on each side, so a patch is 2×2 cells.
    row_count = max(1, 2 * first.shape[0] // PATCH_SIZE)
    column_count = max(1, 2 * first.shape[1] // PATCH_SIZE)
    cropped_errors = squared_errors[: row_count * PATCH_SIZE // 2, : column_count * PATCH_SIZE // 2]
    channel_mse = cv2.resize(cropped_errors, (column_count, row_count), interpolation=cv2.INTER_AREA)
    cell_mse = np.atleast_3d(channel_mse).mean(2)
    patches = np.lib.stride_tricks.sliding_window_view(cell_mse, (min(2, row_count), min(2, column_count)))
    frame_mse = cv2.norm(first, second, cv2.NORM_L2SQR) / first.size
    return frame_mse, float(patches.mean((2, 3)).max())


def psnr(first: ImageLike, second: ImageLike) -> float:
    """Return the PSNR in dB over all channels. Identical images give 100."""
    return convert_mse_to_psnr(compute_mse(*load_pixel_pair(first, second)))


def ssim(first: ImageLike, second: ImageLike) -> float:
    """Return the SSIM of Wang et al., averaged over channels and over all valid Gaussian window positions."""
    first_pixels, second_pixels = load_pixel_pair(first, second)
    height, width, channel_count = first_pixels.shape
    window_size = get_ssim_window_size(height, width)
    row_count = height - window_size + 1
    column_count = width - window_size + 1
    chunk_height = SSIM_CHUNK_ROWS + window_size - 1
    chunks = (np.s_[top : top + chunk_height] for top in range(0, row_count, SSIM_CHUNK_ROWS))
    ssim_sum = sum(_sum_ssim_map(first_pixels[rows], second_pixels[rows], window_size) for rows in chunks)
    return ssim_sum / (row_count * column_count * channel_count)


def get_ssim_window_size(height: int, width: int) -> int:
    """Return the largest odd size, up to SSIM_WINDOW_SIZE, that fits in the image."""
    return min(SSIM_WINDOW_SIZE, (min(height, width) - 1) | 1)


def _sum_squared_errors(first: Pixels, second: Pixels) -> float:
    return float(np.square(np.subtract(first, second, dtype="f4")).sum())


def _sum_ssim_map(first: Pixels, second: Pixels, window_size: int) -> float:
    # In terms of the sum and the difference of the images, SSIM needs only four filters, and similar
    # images lose no precision to cancellation.
    total = np.add(first, second, dtype="f4")
    difference = np.subtract(first, second, dtype="f4")
    total_squared_mean = np.square(_compute_local_mean(total, window_size))
    difference_squared_mean = np.square(_compute_local_mean(difference, window_size))
    total_variance = _compute_local_mean(total * total, window_size) - total_squared_mean
    difference_variance = _compute_local_mean(difference * difference, window_size) - difference_squared_mean
    luminance = _compute_ssim_factor(total_squared_mean, difference_squared_mean, SSIM_K1)
    contrast_structure = _compute_ssim_factor(total_variance, difference_variance, SSIM_K2)
    return float((luminance * contrast_structure).sum(dtype=np.float64))


def _compute_local_mean(values: np.ndarray, window_size: int) -> np.ndarray:
    """Return the Gaussian-weighted mean at each position where the window fits."""
    import cv2

    kernel_shape = (SSIM_WINDOW_SIZE, SSIM_WINDOW_SIZE)
    means = cv2.GaussianBlur(values, kernel_shape, SSIM_WINDOW_SIGMA, borderType=cv2.BORDER_REFLECT)
    margin = window_size // 2
    return means[margin : means.shape[0] - margin, margin : means.shape[1] - margin]


def _compute_ssim_factor(total_term: np.ndarray, difference_term: np.ndarray, k: float) -> np.ndarray:
    stabilizer = 2 * (k * 255) ** 2
    return (total_term - difference_term + stabilizer) / (total_term + difference_term + stabilizer)
