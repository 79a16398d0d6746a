"""The DCT-II basis and JPEG's 8×8 block transform. Stored formats depend on the basis."""

import numpy as np
from numpy.typing import NDArray


def compute_dct_basis(length: int, frequency_count: int | None = None) -> NDArray[np.float64]:
    """Return the lowest `frequency_count` orthonormal basis vectors as rows. The default is all of them."""
    frequencies = np.arange(frequency_count or length)[:, None]
    basis = np.cos(frequencies * (np.arange(length) + 0.5) * (np.pi / length))
    basis[1:] *= 2**0.5
    return basis / length**0.5


BLOCK_DCT_BASIS = compute_dct_basis(8).astype(np.float32)


def decode_blocks(blocks: NDArray[np.int16], quantization_steps: NDArray[np.float32]) -> NDArray[np.float32]:
    """Convert a JPEG plane's quantized (rows, columns, 64) coefficients to samples, centered on 0."""
    row_count, column_count, _ = blocks.shape
    basis = np.kron(BLOCK_DCT_BASIS, BLOCK_DCT_BASIS) * quantization_steps[:, None]
    samples = blocks.reshape(-1, 64).astype(np.float32) @ basis
    sample_blocks = samples.reshape(row_count, column_count, 8, 8)
    return sample_blocks.swapaxes(1, 2).reshape(8 * row_count, 8 * column_count)


def encode_blocks(
    samples: NDArray[np.float32], quantization_steps: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Invert `decode_blocks`, without rounding. Partial blocks replicate the edge, as in JPEG encoders."""
    padded_samples = np.pad(samples, [(0, -length % 8) for length in samples.shape], "edge")
    row_count = len(padded_samples) // 8
    sample_blocks = padded_samples.reshape(row_count, 8, -1, 8).swapaxes(1, 2).reshape(-1, 64)
    basis = np.kron(BLOCK_DCT_BASIS, BLOCK_DCT_BASIS).T / quantization_steps
    return (sample_blocks @ basis).reshape(row_count, -1, 64)
