"""What a search was given, as plain values, and why it found nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

from stegacli.crypto.keys import Key
from stegacli.errors import NothingFoundError, StegaError
from stegacli.schemes.carriers import Carrier
from stegacli.schemes.detections import Detection, FilesDetection, HiddenImagesDetection, Status, get_files
from stegacli.schemes.requests import DetectionContext


@dataclass(frozen=True)
class DecoderSummary:
    origin: str
    image_names: Sequence[str] = ()  # under which its images are revealed
    is_named: bool = False  # otherwise it only lies beside the carrier
    is_encrypted: bool = False  # so the user's passphrase has opened it
    matches_size: bool = True  # its model's frames have the carrier's size


@dataclass(frozen=True)
class SearchSummary:
    source: str
    key_origins: str = "the key"
    named_key: Key | None = None
    has_key_argument: bool = False  # otherwise `named_key` comes from the passphrase
    decoder: DecoderSummary | None = None
    decoder_error: StegaError | None = None  # why the decoder beside the carrier did not open


def summarize_search(
    carrier: Carrier, context: DetectionContext, detections: Sequence[Detection]
) -> SearchSummary:
    decoder_file = context.decoder_file
    decoder_summary = None
    if decoder_file and decoder_file.decoder:
        from stegacli.schemes.model.decoder_encryption import is_decoder_encrypted

        decoder_summary = DecoderSummary(
            origin=str(decoder_file.source),
            image_names=decoder_file.decoder.get_output_names(get_files(detections)),
            is_named=decoder_file.is_named,
            is_encrypted=is_decoder_encrypted(decoder_file.source),
            matches_size=decoder_file.decoder.shape.size == carrier.video.metadata.size,
        )
    keyring = context.keyring
    return SearchSummary(
        source=str(carrier.source),
        key_origins=keyring.describe_keys(),
        named_key=keyring.named_key,
        has_key_argument=keyring.has_key_argument,
        decoder=decoder_summary,
        decoder_error=decoder_file.error if decoder_file else None,
    )


def explain_absence(detections: Sequence[Detection], search: SearchSummary) -> StegaError:
    """Return the most specific reason for which `detections` lack what the user expects."""
    if search.decoder_error:
        return search.decoder_error
    for detection_type in (HiddenImagesDetection, FilesDetection):
        for detection in detections:
            if isinstance(detection, detection_type) and detection.error:
                return detection.error
    if search.decoder:
        return NothingFoundError(
            f"{search.source}: nothing found: the decoder reveals no hidden images", "Give the model."
        )
    return NothingFoundError(
        f"{search.source}: nothing found with {search.key_origins}, and it has no decoder beside it",
        "For hidden images, name the decoder with --decoder. Another key goes in --key or --passphrase.",
    )


def find_files_failure(detections: Sequence[Detection]) -> FilesDetection | None:
    """Return the detection of files that are damaged, or that the decoder expects in vain."""
    for detection in detections:
        if isinstance(detection, FilesDetection) and detection.status in (Status.DAMAGED, Status.ABSENT):
            return detection
    return None
