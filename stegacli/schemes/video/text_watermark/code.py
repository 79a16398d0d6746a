"""The signature's text, and the keyed projection between a frame's cells and the values that encode it.

Each value is a keyed linear combination of the cells of one tile, not of the whole frame. Motion in one tile
therefore leaves the mark constant in the others: it does not flicker there, and it survives a codec that
copies static blocks.
"""

import unicodedata

import numpy as np

from stegacli.coding import lattice
from stegacli.coding.dct import compute_dct_basis
from stegacli.coding.orthogonal_transform import FloatArray, KeyedOrthogonalTransform
from stegacli.coding.payload_format import PAYLOAD_HEADER_BYTES, pack_payload, unpack_payload
from stegacli.coding.signature_grid import SIGNATURE_GRID_SIZE
from stegacli.crypto.aead import AeadCipher
from stegacli.crypto.keys import SIGNATURES_KEY_PURPOSE, Key
from stegacli.crypto.stream import KeyedStream
from stegacli.errors import InputError

CIPHER = AeadCipher("signature 1")
MAX_TEXT_BYTES = 32
VALUE_COUNT = lattice.count_lattice_values(CIPHER.overhead_bytes + PAYLOAD_HEADER_BYTES + MAX_TEXT_BYTES)
TILE_SIDE_CELLS = 4
TILES_PER_SIDE = SIGNATURE_GRID_SIZE // TILE_SIDE_CELLS
TILE_COUNT = TILES_PER_SIDE**2
VALUES_PER_TILE = -(-VALUE_COUNT // TILE_COUNT)
LATTICE_STEP = 5.4  # In 8-bit levels.


def normalize_signature_text(text: str) -> str:
    """Return `text` in Unicode NFC, so that the encoding of its accents does not matter."""
    if not text.strip():
        raise InputError("the signature is empty", "Give a name, or a name and a year.")
    pack_payload(text)  # This raises InputError if `text` is not valid Unicode.
    return unicodedata.normalize("NFC", text)


def validate_signature_text(text: str) -> str:
    """Return `text`, normalized. Raise InputError if it is empty or exceeds MAX_TEXT_BYTES."""
    text = normalize_signature_text(text)
    if not fits_in_signature(text):
        raise InputError(
            f"the signature takes {len(text.encode())} bytes in UTF-8; expected at most {MAX_TEXT_BYTES}",
            f"Shorten it to {MAX_TEXT_BYTES}.",
        )
    return text


def fits_in_signature(text: str) -> bool:
    return len(text.encode()) <= MAX_TEXT_BYTES


def is_signature_key(key: Key) -> bool:
    """Return whether a signature under `key` is evidence. One under the public key can be forged."""
    return key.opens(SIGNATURES_KEY_PURPOSE) and not key.is_public


def check_signature_key(key: Key | None) -> None:
    """Raise InputError if `key` cannot sign. None stands for the personal key, which can."""
    if key and not is_signature_key(key.only_for(SIGNATURES_KEY_PURPOSE)):
        raise InputError("anyone could forge a signature under the public key", "Leave out --public.")


class SignatureCode:
    """The cipher, projection and lattice of one key."""

    def __init__(self, key: Key) -> None:
        self._secret = key.only_for(SIGNATURES_KEY_PURPOSE).secret
        stream = KeyedStream(self._secret, "signature 1")
        self._tile_bases = _draw_tile_bases(stream)
        # For each value, its flat index into (tiles, VALUES_PER_TILE).
        self._value_order = stream.draw_permutation(TILE_COUNT * VALUES_PER_TILE)[:VALUE_COUNT]
        self.lattice = lattice.DitheredLattice(stream, VALUE_COUNT)

    def encrypt_text(self, text: str) -> bytes:
        return CIPHER.encrypt(self._secret, pack_payload(text))

    def decrypt_text(self, ciphertext: bytes) -> str | None:
        """Return the text in `ciphertext`, or None if it is not authentic or its payload is not text."""
        packed_payload = CIPHER.decrypt(self._secret, ciphertext)
        if not packed_payload:
            return None
        payload = unpack_payload(packed_payload)
        return payload if isinstance(payload, str) else None

    def project_cells(self, cells: FloatArray) -> FloatArray:
        """Return the VALUE_COUNT positions of a frame's square grid of `cells`, in lattice steps."""
        blocked_cells = cells.reshape(TILES_PER_SIDE, TILE_SIDE_CELLS, TILES_PER_SIDE, TILE_SIDE_CELLS)
        tiles = blocked_cells.swapaxes(1, 2).reshape(TILE_COUNT, TILE_SIDE_CELLS**2, 1)
        return (self._tile_bases @ tiles).ravel()[self._value_order] / np.float32(LATTICE_STEP)

    def average_by_tile(self, values: FloatArray) -> FloatArray:
        """Replace each of `values` with the mean of the values in its tile."""
        tile_indices = self._value_order // VALUES_PER_TILE
        tile_means = np.bincount(tile_indices, values) / np.maximum(np.bincount(tile_indices), 1)
        return tile_means[tile_indices].astype(np.float32)

    def synthesize_cells(self, displacements: FloatArray) -> FloatArray:
        """Return the smallest perturbation of the cells that moves the first positions by `displacements`."""
        coefficients = np.zeros(TILE_COUNT * VALUES_PER_TILE, np.float32)
        coefficients[self._value_order[: len(displacements)]] = LATTICE_STEP * displacements
        tiles = coefficients.reshape(-1, 1, VALUES_PER_TILE) @ self._tile_bases
        tile_grid = tiles.reshape(TILES_PER_SIDE, TILES_PER_SIDE, TILE_SIDE_CELLS, TILE_SIDE_CELLS)
        return tile_grid.swapaxes(1, 2).reshape(SIGNATURE_GRID_SIZE, SIGNATURE_GRID_SIZE)


def _draw_tile_bases(stream: KeyedStream) -> FloatArray:
    """Return keyed orthonormal vectors with zero mean for each tile: (tiles, VALUES_PER_TILE, cells)."""
    dct_basis = compute_dct_basis(TILE_SIDE_CELLS)
    ac_basis = np.kron(dct_basis, dct_basis)[1:].astype(np.float32)
    tile_bases = []
    for _ in range(TILE_COUNT):
        transform = KeyedOrthogonalTransform(stream, len(ac_basis))
        tile_bases.append(transform.apply_forward(ac_basis.T).T[:VALUES_PER_TILE])
    return np.stack(tile_bases)
