"""Random crops, for training on images of different sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor


def sample_random_crops(images: Sequence[Tensor], first_index: int, crop_count: int, side: int) -> Tensor:
    """Return random crops of the 8-bit `images`, as (crop_count, 3, side, side) from 0 to 1.

    The first crop is from `images[first_index]`, and the others are from random images.
    """
    random_indices = torch.randint(len(images), (crop_count - 1,)).tolist()
    crops = []
    for index in (first_index, *random_indices):
        image = images[index]
        _, height, width = image.shape
        top = int(torch.randint(height - side + 1, ()))
        left = int(torch.randint(width - side + 1, ()))
        crops.append(image[:, top : top + side, left : left + side])
    return torch.stack(crops) / 255
