"""What a command gives to the schemes: the secrets to detect with, and the content to embed."""

from dataclasses import dataclass, field
from functools import cached_property
from threading import Event
from typing import TYPE_CHECKING

from stegacli.crypto.keyring import Keyring
from stegacli.errors import StegaError
from stegacli.files.inputs import Input
from stegacli.media.image.tagged_image import ImageFormat
from stegacli.perceptual.viewing import ViewingConditions
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.carriers import CarrierType

if TYPE_CHECKING:
    from stegacli.perceptual.perturbation import PerceptualContext
    from stegacli.schemes.attachments.media_compression import MediaCompressor
    from stegacli.schemes.fingerprint.issuing import ReceiptIssuer
    from stegacli.schemes.fingerprint.traces import ReceiptSource
    from stegacli.schemes.image.learned.inference import LoadedImageModel
    from stegacli.schemes.model.decoder import HiddenImageDecoder
    from stegacli.schemes.model.session import ModelSession

DEFAULT_MARGIN_DB = 1.0


@dataclass(frozen=True)
class DecoderFile:
    """A decoder that was named, or that lies beside the carrier."""

    source: Input
    decoder: "HiddenImageDecoder | None"
    error: StegaError | None = None  # why `decoder` is None
    is_named: bool = False


@dataclass(frozen=True)
class DetectionContext:
    """Everything that a reader has, apart from the carrier."""

    keyring: Keyring
    decoder_file: DecoderFile | None = None
    learned_model: "LoadedImageModel | None" = None
    receipts: "ReceiptSource | None" = None
    progress: Progress = NO_PROGRESS
    is_exhaustive: bool = True  # if False, a detector may stop at its first mark
    extract_payload: bool = True  # if False, a detector may report PRESENT and skip the costly extraction
    frame_range: range | None = None  # in which to search for hidden images or a signature
    stop_event: Event = field(default_factory=Event)  # set when the detectors that still run are not needed

    @property
    def decoder(self) -> "HiddenImageDecoder | None":
        return self.decoder_file.decoder if self.decoder_file else None


@dataclass(frozen=True)
class ImageOptions:
    """How a payload is embedded in images. One instance serves a whole batch."""

    viewing: ViewingConditions = field(default_factory=ViewingConditions)
    margin_db: float = DEFAULT_MARGIN_DB
    autoencoder: str | None = None
    device: str | None = None
    learned_model: "LoadedImageModel | None" = None

    @cached_property
    def perceptual_context(self) -> "PerceptualContext":
        """This imports torch, which the level `none` does not need."""
        from stegacli.perceptual.autoencoder import EMBEDDING_MODEL_PATH, load_autoencoder
        from stegacli.perceptual.perturbation import PerceptualContext
        from stegacli.training.devices import select_device

        # With a learned model, `autoencoder` names that model's autoencoder.
        autoencoder = None if self.learned_model else self.autoencoder
        device = select_device(self.device)
        return PerceptualContext(
            load_autoencoder(autoencoder or str(EMBEDDING_MODEL_PATH), device), self.viewing, device
        )


@dataclass(frozen=True)
class SignatureRequest:
    issuer: "ReceiptIssuer"
    work_name: str  # as the receipt states it
    recipients: tuple[str | None, ...] = (None,)  # one for each copy

    @property
    def text(self) -> str:
        return self.issuer.text


@dataclass(frozen=True)
class EmbedRequest:
    """What is to be embedded in the copies of one cover. A scheme reads only the fields that concern it."""

    output_type: CarrierType
    keyring: Keyring
    progress: Progress = NO_PROGRESS
    discard: bool = False  # go on despite conflicts with existing marks
    level: str | None = None  # the value of --survive, which selects the scheme for `packed` or `files`
    packed: bytes | None = None  # an image's payload from `pack_payload`, or its share of one
    files: "MediaCompressor | None" = None  # for an ordinary video
    signature: SignatureRequest | None = None
    model: "ModelSession | None" = None  # for a model, with its files and hidden images
    image_options: ImageOptions = field(default_factory=ImageOptions)
    image_format: ImageFormat | None = None  # of the copies, if they are images
    keeps_source_format: bool = False  # a signed image also keeps its source's file size

    def get_image_format(self) -> ImageFormat:
        assert self.image_format is not None
        return self.image_format
