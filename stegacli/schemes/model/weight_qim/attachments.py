"""Embedding and extraction of attached files in the weights of a model's segments."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from stegacli.crypto.keys import ATTACHMENTS_KEY_PURPOSE, Key, stretch_passphrase
from stegacli.crypto.stream import derive_key
from stegacli.nerv.model import NervModel
from stegacli.nerv.segment import ModelSegment, SegmentNetwork
from stegacli.schemes.attachments import bundle
from stegacli.schemes.attachments.bundle import ExtractedAttachments
from stegacli.schemes.model.weight_qim import lattice
from stegacli.schemes.model.weight_qim.capacity import LENGTH_PREFIX_BYTES, get_attachment_capacity_bytes
from stegacli.training.precision import MAX_FLOAT16


@dataclass(frozen=True)
class ModelAttachments(ExtractedAttachments):
    nonce: bytes
    # Derived from the key and `nonce`, so it is specific to one model. That model's decoder may store it.
    secret: bytes = field(repr=False)

    @classmethod
    def from_key(cls, key: Key, files: bundle.AttachmentFiles, nonce: bytes) -> Self:
        return cls(files, key, nonce, _derive_model_secret(key, nonce))


def embed_attachment_chunk(
    segment: ModelSegment, segment_index: int, attachments: ModelAttachments, chunk: bytes
) -> None:
    """Embed `chunk` in the weights of `segment`, which must already be rounded to the model's precision."""
    weights = _flatten_weights(segment)
    # Only the first segment's nonce is read. The other segments keep their own bits, because the same nonce
    # in every segment would be detectable.
    nonce = attachments.nonce if segment_index == 0 else lattice.read_nonce(weights)
    lattice.embed_payload(weights, nonce, _derive_segment_secret(attachments.secret, segment_index), chunk)

    tensors = _list_carrier_tensors(segment.network)
    flat_tensors = torch.from_numpy(weights).split([tensor.numel() for tensor in tensors])
    for tensor, flat_tensor in zip(tensors, flat_tensors, strict=True):
        tensor.copy_(flat_tensor.view(tensor.shape))


def extract_attachments(
    model: NervModel, keys: Iterable[Key], secret: bytes | None = None
) -> ModelAttachments | None:
    """Return the attachments that one of `keys` opens, or else a decoder's `secret`, or None.

    Raise `DamagedAttachmentsError` if they are present but incomplete; no partial result is returned.
    """
    if get_attachment_capacity_bytes(model.shapes, model.precision) == 0:
        return None
    first_segment, _ = model.locate_frame(0)
    weights = _flatten_weights(first_segment)
    nonce = lattice.read_nonce(weights)
    for model_secret, key in _generate_candidate_secrets(keys, secret, nonce):
        payload = lattice.extract_payload(weights, model_secret)
        if payload is None:
            continue
        if len(model.shapes) > 1:
            payload = _join_chunks(payload, model, model_secret)
        return ModelAttachments(bundle.unpack_files(payload), key, nonce, model_secret)
    return None


def _generate_candidate_secrets(
    keys: Iterable[Key], decoder_secret: bytes | None, nonce: bytes
) -> Iterator[tuple[bytes, Key | None]]:
    """Yield each model secret to try, with the key that it was derived from if that is known."""
    for key in keys:
        if key.opens(ATTACHMENTS_KEY_PURPOSE):
            yield _derive_model_secret(key, nonce), key
    if decoder_secret:
        # Anyone can write with the public key, so it is reported even if a decoder supplied the secret.
        is_public = decoder_secret == _derive_model_secret(Key.public(), nonce)
        yield decoder_secret, Key.public() if is_public else None


def _join_chunks(first_chunk: bytes, model: NervModel, model_secret: bytes) -> bytes:
    """Return the payload that starts in `first_chunk`, after a length prefix, and continues in `model`."""
    expected_length = int.from_bytes(first_chunk[:LENGTH_PREFIX_BYTES])
    payload = bytearray(first_chunk[LENGTH_PREFIX_BYTES:])
    for segment_index in range(1, len(model.shapes)):
        if len(payload) >= expected_length:
            break
        segment_secret = _derive_segment_secret(model_secret, segment_index)
        chunk = lattice.extract_payload(_flatten_weights(model.load_segment(segment_index)), segment_secret)
        if chunk is None:
            break
        payload += chunk
    if len(payload) != expected_length:
        raise lattice.DamagedAttachmentsError
    return bytes(payload)


def _derive_model_secret(key: Key, nonce: bytes) -> bytes:
    if key.passphrase:
        key_material = stretch_passphrase(key.passphrase, nonce)
    else:
        key_material = key.only_for(ATTACHMENTS_KEY_PURPOSE).secret
    return derive_key(key_material, f"attachments {nonce.hex()}")


def _derive_segment_secret(model_secret: bytes, segment_index: int) -> bytes:
    if segment_index == 0:
        return model_secret
    return derive_key(model_secret, f"attachments in segment {segment_index}")


def _list_carrier_tensors(network: SegmentNetwork) -> list[Tensor]:
    """Return the tensors that carry attachments. The stored format depends on their order, by name."""
    return [
        tensor
        for name, tensor in sorted(network.state_dict().items())
        if name not in network.noise_sensitive_parameters
    ]


def _flatten_weights(segment: ModelSegment) -> lattice.FlatWeights:
    """Return a flat copy of the carrier tensors, in the segment's stored precision."""
    tensors = (tensor.clamp(-MAX_FLOAT16, MAX_FLOAT16) for tensor in _list_carrier_tensors(segment.network))
    return np.concatenate([tensor.cpu().numpy().ravel() for tensor in tensors], dtype=segment.precision)
