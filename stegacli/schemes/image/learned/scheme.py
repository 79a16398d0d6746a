"""A learned model from `train image-model`, as a scheme. The user names the model for writing and reading."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from stegacli.coding.convolutional import BitArray
from stegacli.coding.payload_format import Bits, pack_payload, unpack_payload
from stegacli.crypto.keyring import Keyring
from stegacli.crypto.keys import Key
from stegacli.errors import InputError, ReadBackError
from stegacli.schemes.carriers import Carrier, CarrierType, ImageCarrier
from stegacli.schemes.detections import Detection, PayloadDetection, select_detections
from stegacli.schemes.image.codec_scheme import find_payload_conflict, open_mark
from stegacli.schemes.image.learned import framing
from stegacli.schemes.image.marks import Mark, get_image_secret, map_image_secrets
from stegacli.schemes.protocols import Conflict, Detector, EmbeddingPlan, Expectation, ImageEmbedder, Scheme
from stegacli.schemes.requests import DetectionContext, EmbedRequest

if TYPE_CHECKING:
    from stegacli.schemes.image.learned.inference import LoadedImageModel

NAME = "learned"
LEARNED_LEVEL = "model"  # in results, where the other schemes have their value of --survive


class LearnedScheme(Scheme):
    name = NAME
    carrier_types = frozenset({CarrierType.IMAGE})

    def create_detectors(self, carrier: Carrier, context: DetectionContext) -> Sequence[Detector]:
        return [_LearnedDetector(context.learned_model, context)] if context.learned_model else []

    def check_cover(self, cover: Carrier, request: EmbedRequest) -> None:
        model = request.image_options.learned_model
        if model is None:
            return
        width, height = cast(ImageCarrier, cover).image.size
        if min(width, height) < model.side:
            raise InputError(
                f"{cover.source}: is {width}×{height}, smaller than the model's {model.side}×{model.side}",
                "Use a larger cover.",
            )

    def is_affected_by(self, request: EmbedRequest) -> bool:
        # Raw bits are not authenticated, so they cannot be told from an unmarked image surely enough.
        model = request.image_options.learned_model
        return model is not None and model.is_authenticated

    def find_conflict(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> Conflict | None:
        """The new bits replace the existing ones, so nothing has to be erased."""
        return find_payload_conflict(NAME, cover, existing)

    def plan_embedding(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> EmbeddingPlan | None:
        model = request.image_options.learned_model
        if model is None or request.packed is None:
            return None
        return _LearnedPlan(model, request, request.packed)


@dataclass(frozen=True, eq=False)
class _LearnedDetector(Detector):
    model: "LoadedImageModel"
    context: DetectionContext

    def detect_marks(self, carrier: Carrier) -> list[Detection]:
        bits = self.model.extract_bits(cast(ImageCarrier, carrier).image)
        if bits is None:
            return []
        if not self.model.is_authenticated:
            packed = pack_payload(Bits("".join(map(str, bits))))
            return [
                PayloadDetection(
                    scheme=NAME, key=Key.public(), level=LEARNED_LEVEL, packed=packed, is_authenticated=False
                )
            ]
        detections: list[Detection] = []
        for secret in map_image_secrets(self.context.keyring.decryption_keys):
            if decrypted := framing.decrypt_bits(bits, secret):
                detections.append(open_mark(NAME, Mark(LEARNED_LEVEL, secret, decrypted), self.context))
        return detections


@dataclass(frozen=True)
class _LearnedPlan(EmbeddingPlan):
    model: "LoadedImageModel"
    request: EmbedRequest
    packed: bytes

    def create_embedder(self, copy_index: int) -> ImageEmbedder:
        payload = unpack_payload(self.packed)
        if not self.model.is_authenticated:
            return _LearnedEmbedder(self, Key.public(), np.array(list(str(payload)), np.uint8))
        key = self.request.keyring.get_or_create_user_key(self.request.progress)
        return _LearnedEmbedder(
            self, key, framing.encrypt_to_bits(payload, self.model.bit_count, get_image_secret(key))
        )


@dataclass(frozen=True)
class _LearnedEmbedder(ImageEmbedder):
    plan: _LearnedPlan
    key: Key
    bits: BitArray

    def embed_image(self, cover: ImageCarrier) -> Iterator[ImageCarrier]:
        yield from self.plan.model.embed_bits(cover, self.bits, self.plan.request.get_image_format())
        raise self._create_read_back_error(cover)

    def list_expectations(self, copy: Carrier) -> list[Expectation]:
        def check_payload(detections: list[Detection]) -> None:
            payloads = [
                unpack_payload(detection.packed)
                for detection in select_detections(detections, PayloadDetection)
            ]
            if payloads != [unpack_payload(self.plan.packed)]:
                raise self._create_read_back_error(copy)

        context = DetectionContext(Keyring.from_keys([self.key]), learned_model=self.plan.model)
        return [Expectation(NAME, context, check_payload)]

    def _create_read_back_error(self, carrier: Carrier) -> ReadBackError:
        return ReadBackError(
            f"{carrier.source}: the payload did not read back through {self.plan.model.source}, "
            "so nothing was written",
            "Write a .png from a colour photo, train the model for longer, or leave out --model.",
        )
