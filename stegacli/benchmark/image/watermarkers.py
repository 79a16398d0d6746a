"""Adapters that give stegacli and the third-party image watermarking tools one interface."""

import io
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from stegacli.api.image_embed import image_embed
from stegacli.benchmark.context import BenchmarkContext
from stegacli.coding import lattice
from stegacli.coding.convolutional import BitArray
from stegacli.coding.payload_format import Bits, unpack_payload
from stegacli.crypto.keyring import Keyring
from stegacli.crypto.keys import Key
from stegacli.errors import ReadBackError
from stegacli.files.inputs import Input
from stegacli.media.image.in_memory import create_image_input
from stegacli.media.image.tagged_image import FORMATS_BY_SUFFIX, TaggedImage, read_image
from stegacli.pipeline.detection import detect_marks
from stegacli.schemes.carriers import CarrierType, ImageCarrier
from stegacli.schemes.detections import PayloadDetection, select_detections
from stegacli.schemes.image.dct_qim.band import compute_spectrum
from stegacli.schemes.image.dct_qim.extractor import DctQimExtractor
from stegacli.schemes.image.marks import get_image_secret
from stegacli.schemes.registry import get_level_scheme
from stegacli.schemes.requests import DetectionContext

EDIT_TRIAL_BIT_COUNT = 96


class Watermarker(Protocol):
    """Embeds bits in a cover, and extracts them from distorted copies of its most recent stego image."""

    def embed_bits(self, cover: TaggedImage, bits: BitArray) -> TaggedImage: ...

    def extract_bits(self, copy: TaggedImage) -> BitArray | None: ...

    def measure_raw_accuracy(self, copy: TaggedImage) -> float | None:
        """Return the bit accuracy before error correction. Call this after `extract_bits(copy)`."""


@dataclass(frozen=True)
class WatermarkerCase:
    name: str
    watermarker: Watermarker
    bit_counts: tuple[int, ...]  # The payload sizes to measure.


def list_capacity_cases(context: BenchmarkContext) -> list[WatermarkerCase]:
    cases = [
        WatermarkerCase("stegacli", StegacliAdapter(context, "jpeg"), (32, 256, 1024, 2048)),
        WatermarkerCase("stegacli, no margin", StegacliAdapter(context, "jpeg", margin=0), (1024, 2048)),
        WatermarkerCase("stegacli, foveation 0", StegacliAdapter(context, "jpeg", foveation=0), (256,)),
        WatermarkerCase("stegacli none", StegacliAdapter(context, "none"), (32_768, 65_536)),
        *_find_installed_watermarkers(),
    ]
    if shutil.which("steghide"):
        cases.append(WatermarkerCase("steghide", SteghideAdapter(context), (32_768,)))
    return cases


def list_chain_cases(context: BenchmarkContext) -> list[WatermarkerCase]:
    return [
        WatermarkerCase("stegacli", StegacliAdapter(context, "jpeg"), (2048,)),
        WatermarkerCase("stegacli, no margin", StegacliAdapter(context, "jpeg", margin=0), (2048,)),
    ]


def list_edit_cases(context: BenchmarkContext) -> list[WatermarkerCase]:
    """Return the cases for the edit trials. Third-party tools embed only 32 bits, which favours them."""
    return [
        WatermarkerCase("stegacli crop", StegacliAdapter(context, "crop"), (EDIT_TRIAL_BIT_COUNT,)),
        WatermarkerCase("stegacli", StegacliAdapter(context, "jpeg"), (EDIT_TRIAL_BIT_COUNT,)),
        *_find_installed_watermarkers(),
    ]


def _find_installed_watermarkers() -> Iterator[WatermarkerCase]:
    if find_spec("imwatermark"):
        yield WatermarkerCase("dwtDctSvd", InvisibleWatermarkAdapter("dwtDctSvd"), (32, 256))
        if find_spec("onnxruntime"):
            yield WatermarkerCase("RivaGAN", InvisibleWatermarkAdapter("rivaGan"), (32,))
    if find_spec("blind_watermark"):
        yield WatermarkerCase("blind-watermark", BlindWatermarkAdapter(), (32, 256))


class StegacliAdapter:
    def __init__(self, context: BenchmarkContext, survive: str, **embed_options: float) -> None:
        self._survive = survive
        self._embed_options: dict[str, Any] = {
            "survive": survive,
            "device": str(context.device),
            **embed_options,
        }

    def embed_bits(self, cover: TaggedImage, bits: BitArray) -> TaggedImage:
        self._key = Key.new()
        payload = Bits("".join(map(str, bits)))
        output = io.BytesIO()
        image_embed(cover.color, payload, output, key=self._key, **self._embed_options)
        self._stego = read_image(create_image_input(output))
        return self._stego

    def extract_bits(self, copy: TaggedImage) -> BitArray | None:
        carrier = ImageCarrier.from_image(Input(Path("the copy"), b""), copy)
        scheme = get_level_scheme(CarrierType.IMAGE, self._survive)
        detections = detect_marks(
            carrier, [scheme], DetectionContext(Keyring(self._key), is_exhaustive=False)
        )
        for detection in select_detections(detections, PayloadDetection):
            return np.array(list(str(unpack_payload(detection.packed))), np.uint8)
        return None

    def measure_raw_accuracy(self, copy: TaggedImage) -> float | None:
        """Return the accuracy of the coded bits, after fitting the copy's gain and blur to the lattice."""
        if self._survive == "none":
            return None
        detection = DctQimExtractor(self._stego).search_upright([get_image_secret(self._key)])
        assert detection
        projection = detection.projection
        embedded_values = detection.positions[: detection.value_count]
        coded_bits = (projection.lattice.compute_phasors(embedded_values).real < 0).astype(np.uint8)
        lattice_points = projection.lattice.quantize_to_bits(embedded_values, coded_bits)

        spectrum = compute_spectrum(copy.get_luma(), projection.band.extent)
        (filtered_values,) = projection.project_filtered([spectrum])
        fitted_values = lattice.fit_linear_combination(filtered_values, lattice_points)
        residuals = fitted_values[: len(lattice_points)] - lattice_points
        is_correct = np.cos(lattice.TWO_PI * residuals)[lattice.PILOT_COUNT :] > 0
        return float(is_correct.mean())


class _UncodedAdapter:
    """A third-party tool without error correction. It gets the bit count, and copies at the cover's size."""

    def embed_bits(self, cover: TaggedImage, bits: BitArray) -> TaggedImage:
        self._cover_size = cover.size
        self._embedded_bits = bits
        stego_bgr = self._embed_in_bgr(np.ascontiguousarray(cover.color[..., ::-1]), bits)
        return TaggedImage(np.rint(stego_bgr).clip(0, 255).astype(np.uint8)[..., ::-1].copy())

    def extract_bits(self, copy: TaggedImage) -> BitArray:
        with warnings.catch_warnings(action="ignore"):
            copy_bgr = np.ascontiguousarray(copy.resize(self._cover_size).color[..., ::-1])
            bits = self._extract_from_bgr(copy_bgr)
        self._extracted_bits = np.array(bits, np.uint8)
        return self._extracted_bits

    def measure_raw_accuracy(self, copy: TaggedImage) -> float:
        return float((self._extracted_bits == self._embedded_bits).mean())

    def _embed_in_bgr(self, bgr: np.ndarray, bits: BitArray) -> np.ndarray:
        raise NotImplementedError

    def _extract_from_bgr(self, bgr: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class InvisibleWatermarkAdapter(_UncodedAdapter):
    def __init__(self, method: str) -> None:
        self._package = import_module("imwatermark")
        self._method = method
        if method == "rivaGan":
            self._package.WatermarkEncoder.loadModel()

    def _embed_in_bgr(self, bgr: np.ndarray, bits: BitArray) -> np.ndarray:
        encoder = self._package.WatermarkEncoder()
        encoder.set_watermark("bits", bits)
        return encoder.encode(bgr, self._method)

    def _extract_from_bgr(self, bgr: np.ndarray) -> np.ndarray:
        return self._package.WatermarkDecoder("bits", len(self._embedded_bits)).decode(bgr, self._method)


class BlindWatermarkAdapter(_UncodedAdapter):
    def __init__(self) -> None:
        self._package = import_module("blind_watermark")
        self._package.bw_notes.close()  # Otherwise the package prints a banner.

    def _embed_in_bgr(self, bgr: np.ndarray, bits: BitArray) -> np.ndarray:
        embedder = self._package.WaterMark()
        embedder.read_img(img=bgr)
        embedder.read_wm(bits.astype(bool), mode="bit")
        return embedder.embed()

    def _extract_from_bgr(self, bgr: np.ndarray) -> np.ndarray:
        return self._package.WaterMark().extract(embed_img=bgr, wm_shape=len(self._embedded_bits), mode="bit")


class SteghideAdapter:
    def __init__(self, context: BenchmarkContext) -> None:
        self._image_path = context.allocate_path(".bmp")

    def embed_bits(self, cover: TaggedImage, bits: BitArray) -> TaggedImage:
        self._run_steghide(cover, ["embed", "-N", "-Z", "-ef", "-", "-cf"], np.packbits(bits).tobytes())
        return read_image(Input(self._image_path))

    def extract_bits(self, copy: TaggedImage) -> BitArray | None:
        try:
            payload = self._run_steghide(copy, ["extract", "-xf", "-", "-sf"])
        except ReadBackError:
            return None
        return np.unpackbits(np.frombuffer(payload, np.uint8))

    def measure_raw_accuracy(self, copy: TaggedImage) -> None:
        """Return None, because steghide extracts either the whole payload or nothing."""

    def _run_steghide(self, image: TaggedImage, arguments: list[str], stdin_data: bytes = b"") -> bytes:
        """Run steghide with the path of `image` after `arguments`, and return its stdout."""
        self._image_path.write_bytes(image.encode(FORMATS_BY_SUFFIX[".bmp"], lossless=True))
        command = ["steghide", *arguments, str(self._image_path), "-p", "benchmark"]
        process = subprocess.run(command, input=stdin_data, capture_output=True)
        if process.returncode:
            raise ReadBackError(f"steghide failed with exit code {process.returncode}")
        return process.stdout
