"""Hide six images in Big Buck Bunny, and extract them. Usage: python examples/demo.py DIRECTORY"""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageOps

from stegacli.benchmark.context import locate_sample_images, locate_sample_video

MAX_IMAGE_SIZE = (384, 384)


def run_stegacli(directory: Path, command_line: str) -> None:
    print(f"\n$ stegacli {command_line}", flush=True)
    command = [sys.executable, "-m", "stegacli", *shlex.split(command_line), "--force"]
    subprocess.run(command, cwd=directory, check=True)


def write_sample_media(directory: Path) -> None:
    image_directory = directory / "images"
    image_directory.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(locate_sample_video().path, directory / "video.mp4")
    for sample in locate_sample_images():
        with Image.open(sample.path) as image:
            ImageOps.contain(image, MAX_IMAGE_SIZE).save(image_directory / sample.path.name)


def main(directory: Path) -> None:
    write_sample_media(directory)
    run_stegacli(directory, "embed video.mp4 --hide images --time 90s")
    run_stegacli(directory, "reveal model.safetensors")
    run_stegacli(directory, "verify model.safetensors --against images --source video.mp4 --sheet sheet.png")
    run_stegacli(directory, "render model.safetensors -o watch.mp4")
    print(f"\nLook at {directory / 'sheet.png'}, {directory / 'revealed'} and {directory / 'watch.mp4'}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
