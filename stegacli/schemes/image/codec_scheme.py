"""What the image levels share as schemes: detection with any key, envelopes, conflicts and erasure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from stegacli.crypto.envelopes import decrypt_envelope, is_envelope
from stegacli.crypto.keyring import Keyring
from stegacli.crypto.keys import IMAGES_KEY_PURPOSE, Key
from stegacli.errors import ReadBackError
from stegacli.schemes.carriers import Carrier, CarrierType, ImageCarrier
from stegacli.schemes.detections import Detection, PayloadDetection, Status, select_detections
from stegacli.schemes.image.codec import ImageCodec, MarkSearch
from stegacli.schemes.image.marks import (
    POINTER_TAG,
    Mark,
    describe_mark,
    get_image_secret,
    map_image_secrets,
)
from stegacli.schemes.image.spread_spectrum.extractor import split_into_tiles
from stegacli.schemes.protocols import Conflict, Detector, Expectation, Scheme
from stegacli.schemes.requests import DetectionContext, EmbedRequest

MAX_ERASURES_PER_TILE = 6


class CodecScheme(Scheme):
    """The base of a scheme whose marks an `ImageCodec` reads and erases."""

    carrier_types = frozenset({CarrierType.IMAGE})

    def __init__(self, name: str, codec: ImageCodec) -> None:
        self.name = name
        self.level = codec.name
        self.codec = codec

    def create_detectors(self, carrier: Carrier, context: DetectionContext) -> Sequence[Detector]:
        secrets = self._list_secrets(context.keyring)
        if not secrets:
            return []
        # An exhaustive search gives each secret a thread, unless the codec shares most work between them.
        is_parallel = context.is_exhaustive and self.codec.supports_envelopes
        secret_groups = [[secret] for secret in secrets] if is_parallel else [secrets]
        searches = self.codec.create_searches(cast(ImageCarrier, carrier).image)
        return [
            _CodecDetector(self, search, group, context, is_slow=search is searches.slow)
            for search in searches
            if search
            for group in secret_groups
        ]

    def is_affected_by(self, request: EmbedRequest) -> bool:
        """A copy with two payloads would leave a doubt as to whose it is."""
        return request.packed is not None

    def find_conflict(
        self, cover: Carrier, request: EmbedRequest, existing: Sequence[Detection]
    ) -> Conflict | None:
        conflict = find_payload_conflict(self.name, cover, existing)
        if conflict is None:
            return None
        expectation = self._expect_erasure(cover, request, list_existing_marks(self.name, existing))
        return replace(
            conflict, erase=partial(self._erase_marks, request), list_expectations=lambda: [expectation]
        )

    def _expect_erasure(self, cover: Carrier, request: EmbedRequest, marks: list[Mark]) -> Expectation:
        erased_messages = {mark.packed for mark in marks} - {request.packed}

        def check_erased(detections: list[Detection]) -> None:
            if any(mark.packed in erased_messages for mark in list_existing_marks(self.name, detections)):
                raise _create_erasure_error(cover)

        return Expectation(
            self.name, _create_read_back_context([mark.secret for mark in marks]), check_erased
        )

    def _list_secrets(self, keyring: Keyring) -> list[bytes]:
        keys = keyring.search_keys if self.codec.supports_envelopes else keyring.decryption_keys
        return list(map_image_secrets(keys))

    def _erase_marks(self, request: EmbedRequest, cover: Carrier) -> Carrier:
        image = cast(ImageCarrier, cover).image
        secrets = self._list_secrets(request.keyring.include_default_keys())
        for _ in range(MAX_ERASURES_PER_TILE * len(split_into_tiles(image.size))):
            results = (search(secrets) for search in self.codec.create_searches(image) if search)
            mark = next(filter(None, results), None)
            if mark is None:
                return ImageCarrier.from_image(cover.source, image)
            image = self.codec.erase_mark(image, mark, lambda: request.image_options.perceptual_context)
        raise _create_erasure_error(cover)


@dataclass(frozen=True, eq=False)
class _CodecDetector(Detector):
    scheme: CodecScheme
    search: MarkSearch
    secrets: list[bytes]
    context: DetectionContext
    is_slow: bool

    def detect_marks(self, carrier: Carrier) -> list[Detection]:
        remaining = _CancellableSecrets(list(self.secrets), self.context)
        detections: list[Detection] = []
        while remaining.secrets and (mark := self.search(remaining)):
            detection = open_mark(self.scheme.name, mark, self.context)
            if detection.is_addressed and detection.packed.startswith(POINTER_TAG):
                detection = self._follow_pointer(detection)
            detections.append(detection)
            if detection.status is Status.EXTRACTED and not self.context.is_exhaustive:
                break
            remaining.secrets.remove(mark.secret)
        return detections

    def _follow_pointer(self, pointer: PayloadDetection) -> PayloadDetection:
        body = self.search([pointer.packed.removeprefix(POINTER_TAG)])
        if body is None:
            return replace(pointer, status=Status.PRESENT)
        return replace(pointer, packed=body.packed)


@dataclass(frozen=True)
class _CancellableSecrets:
    """A search iterates over its secrets once for each hypothesis. After a stop request it gets none."""

    secrets: list[bytes]
    context: DetectionContext

    def __iter__(self) -> Iterator[bytes]:
        return iter([] if self.context.stop_event.is_set() else self.secrets)


def open_mark(scheme_name: str, mark: Mark, context: DetectionContext) -> PayloadDetection:
    """Return the detection for `mark`. Under a secret that others know, only an envelope for us counts."""
    keyring = context.keyring
    detection = PayloadDetection(
        scheme=scheme_name,
        status=Status.PRESENT,
        key=map_image_secrets(keyring.search_keys)[mark.secret],
        level=mark.level,
        packed=mark.packed,
        state=mark,
    )
    if not context.extract_payload:
        return detection
    if not is_envelope(mark.packed):
        key = map_image_secrets(keyring.decryption_keys).get(mark.secret)
        return replace(detection, status=Status.EXTRACTED, key=key) if key else detection
    decrypted = decrypt_envelope(mark.packed, keyring.decryption_keys)
    if decrypted is None:
        return detection
    packed, key = decrypted
    return replace(detection, status=Status.EXTRACTED, key=key, packed=packed, is_addressed=True)


def list_existing_marks(scheme_name: str, existing: Sequence[Detection]) -> list[Mark]:
    detections = select_detections(existing, PayloadDetection, Status.PRESENT)
    return [cast(Mark, detection.state) for detection in detections if detection.scheme == scheme_name]


def find_payload_conflict(scheme_name: str, cover: Carrier, existing: Sequence[Detection]) -> Conflict | None:
    """Return the conflict of a new payload with the marks of `scheme_name` among `existing`."""
    descriptions = []
    for mark in list_existing_marks(scheme_name, existing):
        is_public = mark.secret == get_image_secret(Key.public()) and not is_envelope(mark.packed)
        prefix = "public, " if is_public else ""
        descriptions.append(f"{describe_mark(mark)} ({prefix}level {mark.level})")
    if not descriptions:
        return None
    return Conflict(
        reasons=[f"already carries {description}" for description in descriptions],
        hint="Mark the original, or add --discard to erase that from the copy.",
        notes=[f"Erasing {description} from the copy of {cover.source}." for description in descriptions],
    )


def expect_messages(scheme_name: str, messages: dict[bytes, bytes], error: ReadBackError) -> Expectation:
    """Return the expectation that each secret of `messages` reads its message. A failure raises `error`."""

    def check_messages(detections: list[Detection]) -> None:
        marks = list_existing_marks(scheme_name, detections)
        if {mark.secret: mark.packed for mark in marks} != messages:
            raise error

    return Expectation(scheme_name, _create_read_back_context(list(messages)), check_messages)


def _create_read_back_context(secrets: list[bytes]) -> DetectionContext:
    keyring = Keyring.from_keys([Key(secret, IMAGES_KEY_PURPOSE) for secret in secrets])
    return DetectionContext(keyring, is_exhaustive=len(secrets) > 1, extract_payload=False)


def _create_erasure_error(cover: Carrier) -> ReadBackError:
    return ReadBackError(
        f"{cover.source}: its earlier mark could not be erased, so nothing was written", "Mark the original."
    )
