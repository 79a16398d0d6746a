"""Serialization and loading of decoder files."""

from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, model_validator

from stegacli.files import container
from stegacli.files.inputs import Input
from stegacli.nerv.shape import MAX_DETAIL_DEPTH, VideoShape
from stegacli.schemes.model.analog_jscc.extractor import AnalogJsccExtractor, load_analog_jscc_extractor
from stegacli.schemes.model.decoder import DecoderPart, HiddenImageDecoder, HiddenImageExtractor
from stegacli.schemes.model.decoder_encryption import decrypt_decoder, encrypt_decoder
from stegacli.schemes.model.steganerv.extractor import load_steganerv_extractor

# Every part has one set of pilots for each frame. This limit bounds their memory.
MAX_PILOT_SETS = 20_000 * MAX_DETAIL_DEPTH
ATTACHMENT_SECRET_TENSOR = "attachments"
ATTACHMENT_SECRET_BYTES = 32


class DecoderHeader(container.ContainerHeader, VideoShape, frozen=True):
    kind: str = "decoder"
    version: int = 2
    parts: Annotated[tuple[DecoderPart, ...], Field(max_length=MAX_DETAIL_DEPTH)]

    @model_validator(mode="after")
    def _check_pilot_set_count(self) -> Self:
        pilot_set_count = self.frames * len(self.parts)
        if pilot_set_count > MAX_PILOT_SETS:
            raise ValueError(f"frames × parts is {pilot_set_count:,}; expected at most {MAX_PILOT_SETS:,}")
        return self


def serialize_decoder(decoder: HiddenImageDecoder, passphrase: str | None = None) -> bytes:
    """Return the contents of the decoder file, encrypted if there is a `passphrase`."""
    header = DecoderHeader(
        width=decoder.shape.width,
        height=decoder.shape.height,
        frames=decoder.shape.frames,
        parts=tuple(extractor.part for extractor in decoder.extractors),
    )
    tensors: container.Tensors = {}
    for part_index, extractor in enumerate(decoder.extractors):
        for name, tensor in extractor.to_tensors().items():
            tensors[f"{part_index}.{name}"] = tensor
    if decoder.attachment_secret:
        tensors[ATTACHMENT_SECRET_TENSOR] = np.frombuffer(decoder.attachment_secret, np.uint8)
    data = container.serialize_tensors(header, tensors)
    if passphrase is None:
        return data
    return encrypt_decoder(data, passphrase)


def load_decoder(source: Input, device: torch.device, passphrase: str | None = None) -> HiddenImageDecoder:
    """Load and validate the decoder file `source`. An encrypted file requires its `passphrase`."""
    header, tensors = container.load_file(decrypt_decoder(source, passphrase), DecoderHeader)
    extractors: list[HiddenImageExtractor] = []
    for part_index, part in enumerate(header.parts):
        part_tensors = _pop_tensors(tensors, prefix=f"{part_index}.")
        load_extractor = load_steganerv_extractor if part.unet else load_analog_jscc_extractor
        extractors.append(load_extractor(source, header, part, part_tensors, device))

    pattern_count = sum(
        len(extractor.patterns) for extractor in extractors if isinstance(extractor, AnalogJsccExtractor)
    )
    if pattern_count > MAX_DETAIL_DEPTH:
        raise container.create_damage_error(
            source, f"it has {pattern_count:,} patterns; expected at most {MAX_DETAIL_DEPTH}"
        )
    return HiddenImageDecoder(header, extractors, _read_attachment_secret(source, tensors))


def _pop_tensors(tensors: container.Tensors, prefix: str) -> container.Tensors:
    """Remove the tensors whose names start with `prefix`, and return them without that prefix."""
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors.pop(name) for name in names}


def _read_attachment_secret(source: Input, remaining_tensors: container.Tensors) -> bytes | None:
    """Return the attachment secret, if any. Reject every other tensor in `remaining_tensors`."""
    if ATTACHMENT_SECRET_TENSOR not in remaining_tensors:
        container.check_shapes(source, remaining_tensors, {})
        return None
    container.check_shapes(source, remaining_tensors, {ATTACHMENT_SECRET_TENSOR: (ATTACHMENT_SECRET_BYTES,)})
    return remaining_tensors[ATTACHMENT_SECRET_TENSOR].tobytes()
