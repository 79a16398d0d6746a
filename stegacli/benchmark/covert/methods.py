"""The embedding methods that the covert suite compares. Each embeds a number of random bits in a cover."""

import secrets
import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from stegacli.benchmark.context import BenchmarkContext
from stegacli.coding.dct import decode_blocks
from stegacli.files.inputs import Input
from stegacli.media.image.image_io import Pixels
from stegacli.media.image.jpeg.jpeg_file import JpegFile, read_jpeg
from stegacli.media.image.tagged_image import FORMATS_BY_SUFFIX, JPEG_FORMAT, TaggedImage, read_image
from stegacli.schemes.image.syndrome_trellis.embedder import embed_in_jpeg, embed_in_pixels
from stegacli.schemes.image.syndrome_trellis.layout import EncryptedMessage

JPEG_QUALITY = 75
# Embedding rates are in bits per sample, or for JPEG, per non-zero AC coefficient.
SECURE_RATE = 0.0125
PIXEL_RATES = (0.1, 0.4)
JPEG_RATES = (0.1, 0.3, 0.5)
LOW_JPEG_RATES = (0.01, 0.02, 0.05)
# These options minimize steghide's overhead: no filename, compression, checksum or encryption.
STEGHIDE_COMMAND = "steghide embed -N -Z -K -e none -ef - -p benchmark -cf"


@dataclass(frozen=True)
class CoverTile:
    """One cover, in each of the domains "colour", "grey" and "JPEG"."""

    color_pixels: Pixels
    image_index: int  # The index of the image that the tile was cut from.

    @cached_property
    def gray_pixels(self) -> Pixels:
        return np.asarray(TaggedImage(self.color_pixels).to_pil_image().convert("L"))[..., None]

    @cached_property
    def jpeg_bytes(self) -> bytes:
        return _encode_jpeg(self.gray_pixels)

    @cached_property
    def jpeg(self) -> JpegFile:
        return _parse_jpeg(self.jpeg_bytes)

    def get_pixels(self, domain: str) -> Pixels:
        return self.color_pixels if domain == "colour" else self.gray_pixels

    def count_payload_bits(self, domain: str, rate: float) -> int:
        if domain == "JPEG":
            return int(rate * np.count_nonzero(self.jpeg.planes[0][..., 1:]))
        return int(rate * self.get_pixels(domain).size)


@dataclass(frozen=True)
class EmbeddingMethod:
    domain: str  # "grey", "colour" or "JPEG"
    name: str
    rates: tuple[float, ...]
    embed_bits: Callable[[CoverTile, int], Pixels | JpegFile | None]  # None if the payload does not fit.
    # If the method re-encodes the image, its covers are its own outputs with a minimal payload.
    is_reencoding: bool = False


def list_methods(context: BenchmarkContext) -> Iterator[EmbeddingMethod]:
    """Yield the methods of stegacli, the baselines, and those of the third-party tools that are installed."""
    has_conseal = find_spec("conseal") is not None
    for domain in ("grey", "colour"):
        stegacli_rates = (SECURE_RATE, *PIXEL_RATES) if domain == "colour" else PIXEL_RATES
        yield EmbeddingMethod(domain, "stegacli", stegacli_rates, partial(_embed_pixel_trellis, domain))
        yield EmbeddingMethod(
            domain, "LSB matching", PIXEL_RATES[:1], partial(_simulate_lsb_matching, domain)
        )
        if has_conseal:
            yield EmbeddingMethod(domain, "HILL at its bound", PIXEL_RATES, partial(_simulate_hill, domain))
    yield EmbeddingMethod("JPEG", "stegacli", JPEG_RATES, _embed_jpeg_trellis)
    yield EmbeddingMethod("JPEG", "stegacli, side information", JPEG_RATES[:2], _embed_with_side_information)
    if has_conseal:
        yield EmbeddingMethod("JPEG", "J-UNIWARD at its bound", JPEG_RATES[:2], _simulate_juniward)
    if shutil.which("steghide"):
        embed_in_bmp = partial(_run_steghide, context.allocate_path(".bmp"))
        yield EmbeddingMethod("grey", "steghide", PIXEL_RATES[:1], embed_in_bmp)
        embed_in_jpg = partial(_run_steghide, context.allocate_path(".jpg"))
        yield EmbeddingMethod("JPEG", "steghide", LOW_JPEG_RATES, embed_in_jpg)
    if shutil.which("outguess"):
        run_outguess = partial(_run_outguess, context.allocate_path(".jpg"))
        yield EmbeddingMethod("JPEG", "outguess", LOW_JPEG_RATES[1:], run_outguess, is_reencoding=True)


def _make_random_message(bit_count: int) -> EncryptedMessage:
    """Return random bytes, which are indistinguishable from an encrypted payload.

    stegacli's encryption overhead counts towards `bit_count`. The overhead of the other tools does not.
    """
    return EncryptedMessage(secrets.token_bytes(32), secrets.token_bytes(max(1, bit_count // 8)))


def _embed_pixel_trellis(domain: str, cover: CoverTile, bit_count: int) -> Pixels:
    return embed_in_pixels(cover.get_pixels(domain), [_make_random_message(bit_count)])


def _embed_jpeg_trellis(cover: CoverTile, bit_count: int) -> JpegFile:
    return embed_in_jpeg(cover.jpeg, [_make_random_message(bit_count)])


def _embed_with_side_information(cover: CoverTile, bit_count: int) -> JpegFile:
    uncompressed_luma = cover.gray_pixels[..., 0].astype(np.float32)
    return embed_in_jpeg(cover.jpeg, [_make_random_message(bit_count)], uncompressed_luma)


def _simulate_lsb_matching(domain: str, cover: CoverTile, bit_count: int) -> Pixels:
    pixels = cover.get_pixels(domain)
    # Half of the samples that carry a bit must change, by +1 or -1 with equal probability.
    probability = bit_count / pixels.size / 4
    probabilities = [probability, 1 - 2 * probability, probability]
    changes = np.random.default_rng().choice([-1, 0, 1], pixels.shape, p=probabilities)
    return (pixels + changes).clip(0, 255).astype(np.uint8)


def _simulate_hill(domain: str, cover: CoverTile, bit_count: int) -> Pixels:
    simulate_channel = import_module("conseal").hill.simulate_single_channel
    pixels = cover.get_pixels(domain)
    rate = bit_count / pixels.size
    channels = np.moveaxis(pixels, 2, 0)
    return np.dstack([simulate_channel(channel, rate, seed=secrets.randbits(30)) for channel in channels])


def _simulate_juniward(cover: CoverTile, bit_count: int) -> JpegFile:
    if bit_count == 0:
        return cover.jpeg
    blocks = cover.jpeg.planes[0]
    quantization_table = cover.jpeg.quantization_tables[0]
    stego_blocks = import_module("conseal").juniward.simulate_single_channel(
        np.rint(decode_blocks(blocks, quantization_table) + 128).clip(0, 255).astype(np.float64),
        blocks.reshape(*blocks.shape[:2], 8, 8),
        quantization_table.reshape(8, 8),
        bit_count / cover.count_payload_bits("JPEG", rate=1),
        seed=secrets.randbits(30),
    )
    return cover.jpeg.replace_luma(stego_blocks.reshape(blocks.shape).astype(np.int16))


def _run_steghide(image_path: Path, cover: CoverTile, bit_count: int) -> Pixels | JpegFile | None:
    is_jpeg = image_path.suffix == ".jpg"
    if is_jpeg:
        image_path.write_bytes(cover.jpeg_bytes)
    else:
        image_path.write_bytes(
            TaggedImage(cover.gray_pixels).encode(FORMATS_BY_SUFFIX[".bmp"], lossless=True)
        )
    command = [*STEGHIDE_COMMAND.split(), str(image_path)]
    payload = _make_random_message(bit_count).ciphertext
    if subprocess.run(command, input=payload, capture_output=True).returncode:
        return None
    if is_jpeg:
        return _parse_jpeg(image_path.read_bytes())
    return read_image(Input(image_path)).color[..., :1]


def _run_outguess(cover_path: Path, cover: CoverTile, bit_count: int) -> JpegFile | None:
    payload_path = cover_path.with_suffix(".bin")
    stego_path = cover_path.with_suffix(".out.jpg")
    cover_path.write_bytes(_encode_jpeg(cover.gray_pixels.repeat(3, axis=2)))  # outguess requires RGB.
    payload_path.write_bytes(_make_random_message(bit_count).ciphertext)
    command = ["outguess", "-k", "benchmark", "-p", str(JPEG_QUALITY)]
    command += ["-d", str(payload_path), str(cover_path), str(stego_path)]
    if subprocess.run(command, capture_output=True).returncode:
        return None
    return _parse_jpeg(stego_path.read_bytes())


def _encode_jpeg(pixels: Pixels) -> bytes:
    jpeg_format = replace(JPEG_FORMAT, save_options={"quality": JPEG_QUALITY})
    return TaggedImage(pixels).encode(jpeg_format, lossless=False)


def _parse_jpeg(data: bytes) -> JpegFile:
    jpeg = read_jpeg(Input(Path("cover.jpg"), data))
    assert jpeg
    return jpeg
