"""File name suffixes, and checks that an output's suffix matches its content."""

import os
from collections.abc import Collection
from pathlib import Path

from stegacli.errors import InputError

MODEL_SUFFIX = ".safetensors"
DECODER_SUFFIX = ".decoder.safetensors"
KEY_SUFFIX = ".key"
RECEIPT_SUFFIX = ".receipt"
VIDEO_SUFFIXES = {
    ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg",
    ".ogv", ".3gp", ".mxf", ".y4m", ".dv", ".ivf", ".nut", ".asf", ".vob", ".qt", ".m2v", ".3g2", ".f4v",
}  # fmt: skip
TEXT_SUFFIXES = {".txt", ".json", ".csv", ".md", ".html", ".xml", ".svg"}
KNOWN_SUFFIXES = VIDEO_SUFFIXES | TEXT_SUFFIXES | {
    MODEL_SUFFIX, DECODER_SUFFIX, KEY_SUFFIX, RECEIPT_SUFFIX,
    ".png", ".jpg", ".jpeg", ".webp", ".avif", ".heic", ".heif", ".tif", ".tiff", ".bmp",
    ".gif", ".ppm", ".mpo", ".jxl", ".pdf", ".docx", ".zip", ".tar", ".gz", ".7z", ".mp3", ".m4a", ".wav",
    ".flac", ".ogg", ".pt", ".pth", ".ckpt", ".pkl", ".onnx", ".npy", ".npz",
}  # fmt: skip


def check_suffix(
    name: str | os.PathLike[str], content_description: str, allowed_suffixes: Collection[str], hint: str
) -> None:
    """Reject a known suffix that is not in `allowed_suffixes`. An unknown suffix, or none, is accepted."""
    path = Path(name)
    suffix = DECODER_SUFFIX if path.name.lower().endswith(DECODER_SUFFIX) else path.suffix.lower()
    if suffix in KNOWN_SUFFIXES and suffix not in allowed_suffixes:
        raise InputError(f"{path}: would be {content_description}, and not a {suffix} file", hint)


def check_directory_name(name: str | os.PathLike[str]) -> None:
    """Reject a new directory whose `name` has a file's suffix, unless it ends in a separator."""
    if not os.fspath(name).endswith(("/", os.sep)) and not Path(name).is_dir():
        check_suffix(name, "a directory", (), "Name a directory, such as out/.")
