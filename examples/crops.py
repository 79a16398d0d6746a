"""Write random square crops to hide. Usage: python examples/crops.py IMAGE_DIR OUTPUT_DIR COUNT SIDE"""

import random
import sys
from pathlib import Path

from PIL import Image


def main(image_directory: Path, output_directory: Path, crop_count: int, side: int) -> None:
    image_paths = sorted(image_directory.iterdir())
    rng = random.Random(0)
    output_directory.mkdir(parents=True)
    for index in range(crop_count):
        with Image.open(image_paths[index % len(image_paths)]) as image:
            left = rng.randint(0, image.width - side)
            top = rng.randint(0, image.height - side)
            image.crop((left, top, left + side, top + side)).save(output_directory / f"{index:03}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
