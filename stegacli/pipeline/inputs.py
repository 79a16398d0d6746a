"""Opening an input as a carrier, and loading the decoder that belongs to it."""

from stegacli.errors import InputError, StegaError
from stegacli.files.container import is_safetensors, read_base_header
from stegacli.files.inputs import Input, InputSource
from stegacli.media.image.image_io import is_still_image
from stegacli.progress import Progress
from stegacli.schemes.carriers import Carrier, ImageCarrier, ModelCarrier, VideoCarrier
from stegacli.schemes.requests import DecoderFile


def open_carrier(source: Input, device: str | None, progress: Progress) -> Carrier:
    """Open an image, a video, a directory of frames or a model for reading. Damaged parts are skipped."""
    if is_safetensors(source):
        return _open_stored_carrier(source, device, progress)
    if is_still_image(source):
        return ImageCarrier(source, progress=progress)
    from stegacli.media.video.reader import open_video  # FFmpeg is slow to import

    return VideoCarrier(open_video(source, progress, discard_corrupt=True))


def open_decoder(
    carrier: Carrier,
    named: InputSource | None,
    passphrase: str | None,
    device: str | None,
    progress: Progress,
) -> DecoderFile | None:
    """Load the `named` decoder, or else the one beside `carrier`, which need not open."""
    from stegacli.schemes.model.decoder import find_decoder_file

    source = find_decoder_file(carrier.source) if named is None else Input.from_source(named, is_secret=True)
    if source is None and device is None:
        return None
    # These import torch.
    from stegacli.schemes.model.decoder_file import load_decoder
    from stegacli.training.devices import select_device

    selected_device = select_device(device)  # an invalid --device is an error even without a decoder
    if source is None:
        return None
    try:
        decoder = load_decoder(source, selected_device, passphrase)
    except StegaError as error:
        if named is not None:
            raise
        progress.note(f"Going on without the decoder beside it: {error}.")
        return DecoderFile(source, None, error)
    if decoder.attachment_secret and not isinstance(carrier, ModelCarrier):
        progress.note("The attachments are in the model alone, and in no rendering.")
    return DecoderFile(source, decoder, is_named=named is not None)


def _open_stored_carrier(source: Input, device: str | None, progress: Progress) -> Carrier:
    from stegacli.schemes.fingerprint.catalogue import RECEIPT_KIND, load_receipts
    from stegacli.schemes.fingerprint.reference import ReferenceVideo

    if read_base_header(source).kind == RECEIPT_KIND:
        # An exported receipt is a suspect when two claims on one work are compared.
        references = list(load_receipts(source).references.values())
        if len(references) != 1:
            raise InputError(
                f"{source}: holds {len(references)} works; expected 1", "Export them one at a time."
            )
        return VideoCarrier(ReferenceVideo(source, references[0]))
    from stegacli.nerv.model_video import ModelVideo
    from stegacli.training.devices import select_device

    return ModelCarrier(ModelVideo(source, select_device(device), None, progress, True))
