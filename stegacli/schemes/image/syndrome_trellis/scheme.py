"""The image level `none` as a scheme."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from stegacli.crypto.envelopes import CONTENT_KEY_BYTES
from stegacli.errors import ReadBackError
from stegacli.media.image.image_io import read_image_metadata
from stegacli.media.image.tagged_image import JPEG_FORMAT
from stegacli.progress import Progress
from stegacli.schemes.carriers import Carrier, ImageCarrier
from stegacli.schemes.detections import Detection
from stegacli.schemes.image.codec_scheme import CodecScheme, expect_messages, list_existing_marks
from stegacli.schemes.image.marks import POINTER_TAG, describe_mark, get_image_secret
from stegacli.schemes.image.syndrome_trellis.codec import (
    CIPHER,
    SyndromeTrellisCodec,
    compute_jpeg_capacity,
    estimate_secure_capacity,
)
from stegacli.schemes.image.syndrome_trellis.layout import EncryptedMessage
from stegacli.schemes.protocols import Capacity, Conflict, EmbeddingPlan, Expectation, ImageEmbedder
from stegacli.schemes.requests import EmbedRequest

NAME = "syndrome_trellis"
# For each recipient: the size of its envelope, and the capacity of the values that the body must leave to it.
ENVELOPE_BYTES = 110
ENVELOPE_RESERVE_BYTES = 700


class SyndromeTrellisScheme(CodecScheme):
    def __init__(self) -> None:
        super().__init__(NAME, SyndromeTrellisCodec())

    def estimate_capacity(self, cover: Carrier, request: EmbedRequest | None, progress: Progress) -> Capacity:
        from stegacli.media.image.jpeg_tags import prepare_jpeg_cover
        from stegacli.schemes.image.destinations import choose_output_format

        image = cast(ImageCarrier, cover).image
        image_format = (
            request.get_image_format() if request else choose_output_format(cover.source, self.codec.name)
        )
        if image_format.name == JPEG_FORMAT.name:
            jpeg, file_bytes = prepare_jpeg_cover(cover.source, image)
            capacity_bytes = compute_jpeg_capacity(jpeg, file_bytes)
            secure_bytes = estimate_secure_capacity(jpeg)
        else:
            capacity_bytes = self.codec.get_payload_capacity(image.size, image.color.shape[2])
            secure_bytes = estimate_secure_capacity(image)
        recipients = request.keyring.recipients if request else None
        recipient_count = len(recipients.addresses) if recipients else 0
        return Capacity(
            payload_bytes=max(0, capacity_bytes - ENVELOPE_RESERVE_BYTES * recipient_count),
            secure_bytes=max(0, secure_bytes - ENVELOPE_BYTES * recipient_count),
        )

    def is_affected_by(self, request: EmbedRequest) -> bool:
        """Any change to the samples destroys such a mark."""
        return True

    def find_conflict(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> Conflict | None:
        if request.signature is None:
            return super().find_conflict(cover, request, existing)
        descriptions = [describe_mark(mark) for mark in list_existing_marks(NAME, existing)]
        if not descriptions:
            return None
        return Conflict(
            reasons=[f"carries {description}, which signing erases" for description in descriptions],
            hint="Add --discard to allow that.",
            notes=[
                f"Erasing {description} from the copies of {cover.source}." for description in descriptions
            ],
        )

    def plan_embedding(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> EmbeddingPlan | None:
        if request.packed is None or request.level != self.level:
            return None
        return _SyndromeTrellisPlan(request, request.packed)


@dataclass(frozen=True)
class _SyndromeTrellisPlan(EmbeddingPlan):
    request: EmbedRequest
    packed: bytes

    def create_embedder(self, copy_index: int) -> ImageEmbedder:
        keyring = self.request.keyring
        if keyring.recipients is None:
            secret = get_image_secret(keyring.get_or_create_user_key(self.request.progress))
            return _SyndromeTrellisEmbedder(self.request, {secret: self.packed})
        # Each recipient gets a short envelope, at positions of its own, with the secret of the body.
        body_secret = secrets.token_bytes(CONTENT_KEY_BYTES)
        messages = {
            get_image_secret(recipient.embedding_key): recipient.encrypt(POINTER_TAG + body_secret)
            for recipient in keyring.recipients.split_recipients()
        }
        messages[body_secret] = self.packed
        return _SyndromeTrellisEmbedder(self.request, messages)


@dataclass(frozen=True)
class _SyndromeTrellisEmbedder(ImageEmbedder):
    request: EmbedRequest
    messages: dict[bytes, bytes]  # by secret; the last is the body

    def embed_image(self, cover: ImageCarrier) -> Iterator[ImageCarrier]:
        from stegacli.media.image.jpeg_tags import prepare_jpeg_cover
        from stegacli.schemes.image.syndrome_trellis.embedder import embed_in_jpeg, embed_in_pixels

        image = cover.image
        image_format = self.request.get_image_format()
        viewing = self.request.image_options.viewing
        gaze_weights = None
        if viewing.foveation:
            from stegacli.perceptual.cost import compute_gaze_weights

            gaze_weights = compute_gaze_weights(image.size, viewing)
        self._warn_about_format(cover)
        if image_format.name == JPEG_FORMAT.name:
            precover_luma = None
            if not image.jpeg:
                precover_luma = np.asarray(image.composite_on_white().convert("L"), np.float32)
            jpeg, _ = prepare_jpeg_cover(cover.source, image)
            data = embed_in_jpeg(jpeg, self._encrypt_messages(), precover_luma, gaze_weights).encode()
        else:
            color = embed_in_pixels(image.color, self._encrypt_messages(), gaze_weights)
            data = replace(image, color=color).encode(image_format, lossless=True)
        yield cover.open_copy(data)

    def list_expectations(self, copy: Carrier) -> list[Expectation]:
        error = ReadBackError(
            f"{copy.source}: the payload did not read back, so nothing was written",
            "Shorten it, or use a larger cover.",
        )
        return [expect_messages(NAME, self.messages, error)]

    def _encrypt_messages(self) -> list[EncryptedMessage]:
        body_secret = list(self.messages)[-1]
        return [
            EncryptedMessage(secret, CIPHER.encrypt(secret, message), is_narrow=secret != body_secret)
            for secret, message in self.messages.items()
        ]

    def _warn_about_format(self, cover: ImageCarrier) -> None:
        if read_image_metadata(cover.source).format not in ("JPEG", "MPO"):
            return
        if self.request.get_image_format().name != JPEG_FORMAT.name:
            self.request.progress.note(
                f"The copy of {cover.source} can be detected at any size: the pixels of a JPEG fit its grid "
                "of blocks exactly, and the changes do not. A .jpg is safer."
            )
        elif not cover.image.jpeg:
            self.request.progress.note(
                f"{cover.source} is compressed again: the coefficients of its kind of JPEG cannot be kept."
            )
