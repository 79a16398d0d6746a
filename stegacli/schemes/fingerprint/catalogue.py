"""Collections of references and their receipts, and the exported receipt file."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from stegacli.errors import NothingFoundError
from stegacli.files import container
from stegacli.files.inputs import Input, get_source_name
from stegacli.files.outputs import Output, OutputDestination
from stegacli.files.suffixes import RECEIPT_SUFFIX, check_suffix
from stegacli.files.transaction import stage_output
from stegacli.schemes.fingerprint.features import KeyframeFeatures, compute_keyframes
from stegacli.schemes.fingerprint.index import FeatureIndex
from stegacli.schemes.fingerprint.reference import Reference, compute_digest
from stegacli.schemes.fingerprint.scoring import MIN_THIRD_PARTY_SCORE
from stegacli.schemes.fingerprint.statement import AlteredReceiptError, Receipt, validate_receipt

RECEIPT_KIND = "receipt"
EXPORT_WARNING = (
    "It holds a small unmarked copy, with which anyone can claim the work: "
    "publish the receipt's id first, and give the file only to those who must check it."
)


class ReceiptCatalogue(Protocol):
    """The references and receipts that a detector searches."""

    min_score: float  # a lower bound on the detection threshold

    @property
    def feature_index(self) -> FeatureIndex: ...

    def get_reference(self, digest: str) -> Reference: ...

    def get_receipts(self, digest: str | None = None) -> list[Receipt]:
        """Return the receipts of the reference with this `digest`, or all receipts."""


class ReceiptBundle:
    """A catalogue of a few references, in memory or in one exported file."""

    min_score = MIN_THIRD_PARTY_SCORE

    def __init__(self, references: Sequence[Reference], receipts: Sequence[Receipt]) -> None:
        self.references = {reference.digest: reference for reference in references}
        self._receipts = list(receipts)

    @cached_property
    def keyframes(self) -> dict[str, list[KeyframeFeatures]]:
        return {digest: compute_keyframes(reference) for digest, reference in self.references.items()}

    @cached_property
    def feature_index(self) -> FeatureIndex:
        return FeatureIndex(self.keyframes.items())

    def get_reference(self, digest: str) -> Reference:
        return self.references[digest]

    def get_receipts(self, digest: str | None = None) -> list[Receipt]:
        if digest is None:
            return list(self._receipts)
        return [receipt for receipt in self._receipts if receipt.statement.work == digest]


class SignedStatement(container.HeaderRecord, frozen=True):
    statement: str  # JSON, exactly as signed
    signature: str  # hexadecimal


class ReceiptHeader(container.ContainerHeader, frozen=True):
    kind: str = RECEIPT_KIND
    version: int = 1
    receipts: tuple[SignedStatement, ...]
    manifests: tuple[str, ...]


def create_receipt_output(destination: OutputDestination, force: bool) -> Output:
    """Return the output for an exported receipt, after checking the suffix of `destination`."""
    hint = f"Use the suffix {RECEIPT_SUFFIX}."
    check_suffix(get_source_name(destination), "a receipt", [RECEIPT_SUFFIX], hint)
    return Output.from_destination(destination, force)


def export_receipts(output: Output, catalogue: ReceiptCatalogue, receipts: Sequence[Receipt]) -> None:
    """Write `receipts` to `output`, together with their references from `catalogue`."""
    digests = dict.fromkeys(receipt.statement.work for receipt in receipts)
    references = [catalogue.get_reference(digest) for digest in digests]
    header = ReceiptHeader(
        receipts=tuple(
            SignedStatement(statement=receipt.statement_json.decode(), signature=receipt.signature.hex())
            for receipt in receipts
        ),
        manifests=tuple(reference.manifest_json.decode() for reference in references),
    )
    with stage_output(output) as temporary_path:
        container.write_tensor_groups(temporary_path, header, _iterate_part_tensors(references))


def load_receipts(source: Input) -> ReceiptBundle:
    """Load the exported receipt file `source`, and verify the signature of every statement in it.

    The parts of each reference are read on demand, and verified then.
    """
    header = container.read_header(source, ReceiptHeader)
    try:
        receipts = _parse_receipts(header)
    except AlteredReceiptError as error:
        raise NothingFoundError(
            f"{source}: was changed after it was signed, and proves nothing: {error}",
            "Ask its signer for it again.",
        ) from None
    except ValueError:
        raise container.create_damage_error(source, "a statement in it cannot be read") from None
    references = [
        Reference(manifest.encode(), partial(_read_part, source, reference_index))
        for reference_index, manifest in enumerate(header.manifests)
    ]
    return ReceiptBundle(references, receipts)


def _parse_receipts(header: ReceiptHeader) -> list[Receipt]:
    """Return the validated receipts of `header`. Raise ValueError if any is invalid."""
    manifests_by_digest = {
        compute_digest(manifest.encode()): manifest.encode() for manifest in header.manifests
    }
    receipts = [
        Receipt(signed.statement.encode(), bytes.fromhex(signed.signature)) for signed in header.receipts
    ]
    for receipt in receipts:
        validate_receipt(receipt, manifests_by_digest.get)
    if manifests_by_digest.keys() != {receipt.statement.work for receipt in receipts}:
        raise AlteredReceiptError("it has a work that no statement names")
    return receipts


def _iterate_part_tensors(references: list[Reference]) -> Iterator[dict[str, NDArray[np.uint8]]]:
    """Yield one part at a time, so that a long video is never in memory as a whole."""
    for reference_index, reference in enumerate(references):
        for part_index in range(len(reference.manifest.parts)):
            tensor_name = _format_tensor_name(reference_index, part_index)
            yield {tensor_name: np.frombuffer(reference.read_part(part_index), np.uint8)}


def _read_part(source: Input, reference_index: int, part_index: int) -> bytes:
    tensor_name = _format_tensor_name(reference_index, part_index)
    return container.read_tensors(source, [tensor_name])[tensor_name].tobytes()


def _format_tensor_name(reference_index: int, part_index: int) -> str:
    return f"{reference_index}.{part_index}"
