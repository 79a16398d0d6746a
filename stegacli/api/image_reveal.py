"""`image_reveal`: the payload of one image, or of the images that it is spread over."""

from collections.abc import Sequence
from dataclasses import dataclass

from stegacli.calls import wrap_api_call
from stegacli.coding.payload_format import Payload, unpack_payload
from stegacli.coding.shares import join_shares
from stegacli.crypto.keyring import Keyring
from stegacli.crypto.keys import Key
from stegacli.errors import InputError, NothingFoundError, format_name_list
from stegacli.files.inputs import Input, InputSource
from stegacli.files.suffixes import MODEL_SUFFIX, VIDEO_SUFFIXES
from stegacli.media.image.directories import list_image_paths
from stegacli.media.image.image_io import is_still_image
from stegacli.media.image.in_memory import ImageLike, create_image_input, normalize_image_list
from stegacli.pipeline.detection import detect_marks
from stegacli.pipeline.extraction import extract_content, has_signature
from stegacli.progress import NO_PROGRESS
from stegacli.schemes.carriers import ImageCarrier
from stegacli.schemes.detections import Detection, PayloadDetection, select_detections
from stegacli.schemes.registry import get_scheme
from stegacli.schemes.requests import DetectionContext


@dataclass(frozen=True)
class Revealed:
    payload: Payload
    survive: str
    public: bool  # anyone could have written it
    sealed: bool = True  # False for the raw bits of a small learned model, which may be wrong
    addressed: bool = False  # sent to the key's address, so that only the key reads it; it is `public` too


@wrap_api_call
def image_reveal(
    image: ImageLike | Sequence[ImageLike], *, key: Key | None = None, model: InputSource | None = None
) -> Revealed:
    """Without `key`, try the personal key, if there is one, and then the public one.

    Several images, or a directory, give the one payload that is spread over them.
    """
    inputs = [create_image_input(item, is_secret=False) for item in normalize_image_list(image)]
    sources = [source for item in inputs for source in _list_images(item)]
    if not sources or (model is not None and len(sources) > 1):
        raise InputError(f"there are {len(sources)} images to read; expected 1", "Give one.")
    keyring = Keyring(key)
    if model is not None:
        return join_payload(
            [_extract_with_model(sources[0], Input.from_source(model), keyring)], str(sources[0])
        )
    if len(sources) == 1:
        return join_payload([extract_payload(sources[0], keyring)], str(sources[0]))
    name = format_name_list([str(item) for item in inputs], 3)
    detections = []
    for source in sources:
        if detection := _find_payload(extract_content(_open_image(source), DetectionContext(keyring))):
            detections.append(detection)
    groups = group_shares(detections)
    if not groups:
        raise _create_nothing_found_error(name, keyring)
    if len(groups) > 1:
        raise InputError(f"{name}: holds {len(groups)} payloads", "Read one at a time, or use --json.")
    return join_payload(detections, name)


def extract_payload(source: Input, keyring: Keyring) -> PayloadDetection:
    """Return the payload or share in the image `source`, or raise NothingFoundError."""
    carrier = _open_image(source)
    context = DetectionContext(keyring)
    if detection := _find_payload(extract_content(carrier, context)):
        return detection
    if has_signature(carrier, context):
        raise NothingFoundError(
            f"{source}: has no payload, but is a signed frame", "stegacli verify reads its signature."
        )
    raise _create_nothing_found_error(source, keyring)


def group_shares(detections: Sequence[PayloadDetection]) -> list[list[int]]:
    """Return the indexes of `detections`, grouped by payload.

    Shares under different keys are never joined.
    """
    groups: dict[object, list[int]] = {}
    for index, detection in enumerate(detections):
        group_id: object = index
        if share := detection.share:
            group_id = (share.payload_id, share.share_count, detection.key, detection.is_addressed)
        groups.setdefault(group_id, []).append(index)
    return list(groups.values())


def join_payload(detections: Sequence[PayloadDetection], source_name: str) -> Revealed:
    """Return the payload of one group from `group_shares`. Raise NothingFoundError if a share is missing."""
    first = detections[0]
    shares = [detection.share for detection in detections if detection.share]
    packed = join_shares(shares, source_name) if shares else first.packed
    is_public = first.is_addressed or (first.key is not None and first.key.is_public)
    return Revealed(
        unpack_payload(packed), first.level, is_public, first.is_authenticated, first.is_addressed
    )


def describe_untrusted_payload(revealed: Revealed) -> str:
    """Return the warning for a payload that is `public`."""
    if revealed.addressed:
        return "This payload was sent to your address: anyone who knows that could have written it."
    return "This payload is public: anyone can read it, and anyone could have written it."


def _extract_with_model(source: Input, model_source: Input, keyring: Keyring) -> PayloadDetection:
    from stegacli.schemes.image.learned.inference import LoadedImageModel  # this imports torch

    carrier = _open_image(source)
    model = LoadedImageModel(model_source, "cpu")
    context = DetectionContext(keyring, learned_model=model)
    if detection := _find_payload(detect_marks(carrier, [get_scheme("learned")], context)):
        return detection
    if model.is_authenticated:
        raise _create_nothing_found_error(source, keyring)
    raise NothingFoundError(
        f"{source}: nothing found with {model_source}", "It needs the model that wrote it, and an exact copy."
    )


def _list_images(source: Input) -> list[Input]:
    if not source.is_directory:
        return [source]
    return [Input(path) for path in list_image_paths(source.path, NO_PROGRESS)]


def _open_image(source: Input) -> ImageCarrier:
    if source.path.suffix.lower() in {*VIDEO_SUFFIXES, MODEL_SUFFIX} and not is_still_image(source):
        raise InputError(f"{source}: is not an image", "stegacli reveal and verify read videos and models.")
    return ImageCarrier(source)


def _find_payload(detections: Sequence[Detection]) -> PayloadDetection | None:
    return next(iter(select_detections(detections, PayloadDetection)), None)


def _create_nothing_found_error(name: object, keyring: Keyring) -> NothingFoundError:
    return NothingFoundError(
        f"{name}: nothing found with {keyring.describe_keys()}",
        "It may need another key (--key, --passphrase). A heavy edit erases a payload, and so does a crop, "
        "unless it was written with --survive crop.",
    )
