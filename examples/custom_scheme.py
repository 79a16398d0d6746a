"""A scheme from outside the package: an encrypted payload in the lowest bits of an image's first samples.

Run it in place of the `stegacli` command:

    python custom_scheme.py image-embed cover.png --text hello --survive lsb -o marked.png
    python custom_scheme.py verify marked.png

It is easy to detect, and any edit erases it. It only shows the interfaces.
"""

import sys
from dataclasses import dataclass, replace

import numpy as np

from stegacli import ReadBackError
from stegacli.cli.app import run_cli
from stegacli.coding.payload_format import PAYLOAD_HEADER_BYTES
from stegacli.crypto.aead import AeadCipher
from stegacli.schemes.carriers import CarrierType
from stegacli.schemes.image.codec_scheme import expect_messages, find_payload_conflict, open_mark
from stegacli.schemes.image.marks import Mark, get_image_secret, map_image_secrets
from stegacli.schemes.protocols import Capacity, Detector, EmbeddingPlan, ImageEmbedder, Scheme
from stegacli.schemes.registry import register_scheme
from stegacli.schemes.requests import DetectionContext, EmbedRequest

NAME = "lsb"
CIPHER = AeadCipher("example lsb 1")
LENGTH_BYTES = 4


class LsbScheme(Scheme):
    name = NAME
    level = NAME  # `--survive lsb` selects it
    carrier_types = frozenset({CarrierType.IMAGE})

    def create_detectors(self, carrier, context):
        return [LsbDetector(carrier.image.color, context)]

    def estimate_capacity(self, cover, request, progress):
        overhead_bytes = LENGTH_BYTES + CIPHER.overhead_bytes + PAYLOAD_HEADER_BYTES
        if request and request.keyring.recipients:
            overhead_bytes += request.keyring.recipients.overhead_bytes
        return Capacity(payload_bytes=max(0, cover.image.color.size // 8 - overhead_bytes))

    def is_affected_by(self, request):
        return True  # every change to the samples erases it

    def find_conflict(self, cover, request, existing):
        return find_payload_conflict(NAME, cover, existing)

    def plan_embedding(self, cover, request, existing):
        return LsbPlan(request) if request.level == NAME else None


@dataclass(eq=False)
class LsbDetector(Detector):
    samples: np.ndarray
    context: DetectionContext

    def detect_marks(self, carrier):
        data = np.packbits(self.samples & 1).tobytes()
        length = int.from_bytes(data[:LENGTH_BYTES])
        detections = []
        for secret in map_image_secrets(self.context.keyring.search_keys):
            if message := CIPHER.decrypt(secret, data[LENGTH_BYTES : LENGTH_BYTES + length]):
                detections.append(open_mark(NAME, Mark(NAME, secret, message), self.context))
        return detections


@dataclass
class LsbPlan(EmbeddingPlan):
    request: EmbedRequest

    def create_embedder(self, copy_index):
        keyring = self.request.keyring
        secret = get_image_secret(keyring.get_or_create_payload_key(self.request.progress))
        message = (
            keyring.recipients.encrypt(self.request.packed) if keyring.recipients else self.request.packed
        )
        return LsbEmbedder(self.request, secret, message)


@dataclass
class LsbEmbedder(ImageEmbedder):
    request: EmbedRequest
    secret: bytes
    message: bytes

    def embed_image(self, cover):
        ciphertext = CIPHER.encrypt(self.secret, self.message)
        bits = np.unpackbits(np.frombuffer(len(ciphertext).to_bytes(LENGTH_BYTES) + ciphertext, np.uint8))
        samples = cover.image.color.flatten()
        samples[: len(bits)] = samples[: len(bits)] & 0xFE | bits
        marked = replace(cover.image, color=samples.reshape(cover.image.color.shape))
        yield cover.open_copy(marked.encode(self.request.get_image_format(), lossless=True))

    def list_expectations(self, copy):
        error = ReadBackError(f"{copy.source}: the payload did not read back", "Write a .png.")
        return [expect_messages(NAME, {self.secret: self.message}, error)]


if __name__ == "__main__":
    with register_scheme(LsbScheme()):
        sys.exit(run_cli(sys.argv[1:]))
