"""Loading a directory of training images into memory."""

from pathlib import Path

import torch
from torch import Tensor

from stegacli.files.inputs import Input
from stegacli.media.image.directories import list_image_paths
from stegacli.media.image.image_io import Size, read_srgb_pixels
from stegacli.progress import Progress

MAX_TRAINING_IMAGES = 2000


def list_training_images(directory: Input, progress: Progress) -> list[Path]:
    """Return the image paths in `directory`, evenly subsampled to at most MAX_TRAINING_IMAGES."""
    paths = list_image_paths(directory.path, progress)
    if len(paths) <= MAX_TRAINING_IMAGES:
        return paths
    progress.note(f"Using {MAX_TRAINING_IMAGES:,} of the {len(paths):,} images, which is sufficient.")
    return [paths[index * len(paths) // MAX_TRAINING_IMAGES] for index in range(MAX_TRAINING_IMAGES)]


def load_training_image(source: Input, size: Size) -> Tensor:
    """Return the image `source` resized to `size`, as (3, height, width) in uint8."""
    return torch.from_numpy(read_srgb_pixels(source, size)).permute(2, 0, 1)[:3]
