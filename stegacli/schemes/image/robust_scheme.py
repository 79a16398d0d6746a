"""The image levels that survive distortions, `jpeg` and `crop`, as schemes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from stegacli.errors import InputError, ReadBackError
from stegacli.media.image.tagged_image import JPEG_FORMAT
from stegacli.progress import Progress
from stegacli.schemes.carriers import Carrier, ImageCarrier
from stegacli.schemes.detections import Detection
from stegacli.schemes.image.codec import RobustImageCodec
from stegacli.schemes.image.codec_scheme import CodecScheme, expect_messages
from stegacli.schemes.image.marks import get_image_secret
from stegacli.schemes.protocols import Capacity, Detector, EmbeddingPlan, Expectation, ImageEmbedder
from stegacli.schemes.requests import DetectionContext, EmbedRequest


class RobustScheme(CodecScheme):
    codec: RobustImageCodec

    def create_detectors(self, carrier: Carrier, context: DetectionContext) -> Sequence[Detector]:
        if context.is_exhaustive:
            cast(ImageCarrier, carrier).image.get_luma()  # computed once, before several threads need it
        return super().create_detectors(carrier, context)

    def estimate_capacity(self, cover: Carrier, request: EmbedRequest | None, progress: Progress) -> Capacity:
        image = cast(ImageCarrier, cover).image
        capacity_bytes = self.codec.get_payload_capacity(image.size, image.color.shape[2])
        recipients = request.keyring.recipients if request else None
        if recipients and not self.codec.supports_envelopes:
            raise InputError(
                f"--survive {self.level} has no capacity for --to", "Use another level, or a shared key."
            )
        envelope_bytes = recipients.overhead_bytes if recipients else 0
        return Capacity(payload_bytes=max(0, capacity_bytes - envelope_bytes))

    def plan_embedding(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> EmbeddingPlan | None:
        if request.packed is None or request.level != self.level:
            return None
        return _RobustPlan(self, request, request.packed)


@dataclass(frozen=True)
class _RobustPlan(EmbeddingPlan):
    scheme: RobustScheme
    request: EmbedRequest
    packed: bytes

    def create_embedder(self, copy_index: int) -> ImageEmbedder:
        # Loading the autoencoder can fail, and must do so before a key is created.
        _ = self.request.image_options.perceptual_context
        keyring = self.request.keyring
        secret = get_image_secret(keyring.get_or_create_payload_key(self.request.progress))
        message = keyring.recipients.encrypt(self.packed) if keyring.recipients else self.packed
        return _RobustImageEmbedder(self.scheme, self.request, secret, message)


@dataclass(frozen=True)
class _RobustImageEmbedder(ImageEmbedder):
    scheme: RobustScheme
    request: EmbedRequest
    secret: bytes
    message: bytes

    def embed_image(self, cover: ImageCarrier) -> Iterator[ImageCarrier]:
        from stegacli.media.image.jpeg_reencoding import CoverReencoder, list_jpeg_formats  # imports OpenCV

        codec = self.scheme.codec
        options = self.request.image_options
        ciphertext = codec.cipher.encrypt(self.secret, self.message)
        embedder = codec.create_embedder(
            cover.image, ciphertext, self.secret, options.perceptual_context, options.margin_db
        )
        image_format = self.request.get_image_format()
        formats = list_jpeg_formats(cover.source) if image_format.name == JPEG_FORMAT.name else [image_format]
        reencoder = CoverReencoder(cover.source)
        for candidate_index, marked_image in enumerate(embedder.generate_candidates()):
            # The faintest candidate is saved only with the cover's own JPEG quality.
            for candidate_format in formats if candidate_index else formats[:1]:
                copy = cover.open_copy(reencoder.encode_image(marked_image, candidate_format))
                if not embedder.check_robustness(copy.image):
                    continue
                if embedder.warning:
                    self.request.progress.note(f"{cover.source} {embedder.warning}.")
                yield copy
        raise _create_read_back_error(cover)

    def list_expectations(self, copy: Carrier) -> list[Expectation]:
        return [expect_messages(self.scheme.name, {self.secret: self.message}, _create_read_back_error(copy))]


def _create_read_back_error(carrier: Carrier) -> ReadBackError:
    return ReadBackError(
        f"{carrier.source}: the payload did not read back at any strength, so nothing was written",
        "Shorten it, use a larger or more opaque cover, or use --survive none for exact copies.",
    )
