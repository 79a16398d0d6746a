"""The receipts that a suspect is traced against, and the result for one of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stegacli.crypto.addresses import Address
from stegacli.crypto.keys import Key
from stegacli.errors import InputError, NothingFoundError, format_name_list
from stegacli.files.inputs import Input, InputSource, PathLike
from stegacli.files.outputs import Output
from stegacli.progress import Progress
from stegacli.schemes.fingerprint.catalogue import (
    EXPORT_WARNING,
    ReceiptBundle,
    ReceiptCatalogue,
    export_receipts,
    load_receipts,
)
from stegacli.schemes.fingerprint.detector import ReceiptMatch
from stegacli.schemes.fingerprint.fields import ReceiptFields
from stegacli.schemes.fingerprint.scoring import MIN_THIRD_PARTY_SCORE
from stegacli.schemes.fingerprint.store import DAMAGE_HINT, ReceiptStore, resolve_store_directory


@dataclass(frozen=True)
class TracedSpan:
    """A time interval of the suspect, and the interval of the reference that it shows, in seconds."""

    start: float
    end: float
    work_start: float | None  # None if the reference is an image
    work_end: float | None


@dataclass(frozen=True)
class Trace(ReceiptFields):
    """A receipt whose pattern was detected in the suspect."""

    score: float  # in standard deviations of the score of an absent pattern
    # Whether the signer is the required one, or the user's key. An unconfirmed trace proves nothing.
    confirmed: bool
    spans: list[TracedSpan]  # empty for an image


@dataclass(frozen=True)
class ReceiptSource:
    catalogue: ReceiptCatalogue
    required_signer: str | None = None  # the address that --signer names
    key: Key | None = None  # whose address is trusted if no signer is required
    store_directory: Path | None = None  # None for an exported receipt

    @classmethod
    def from_arguments(
        cls,
        key: Key | None,
        receipt: InputSource | None,
        store_directory: PathLike | None,
        signer: str | None,
    ) -> "ReceiptSource":
        """Open the exported `receipt` if there is one, or else the store of the private `key`."""
        if receipt is not None and store_directory is not None:
            raise InputError("--receipt conflicts with --receipts", "Use --receipt or --receipts.")
        if store_directory is not None and not Path(store_directory).exists():
            raise InputError(f"{store_directory}: no such receipt directory", "Check --receipts.")
        required_signer = None if signer is None else str(Address.parse(signer))
        if receipt is not None:
            return cls(load_receipts(Input.from_source(receipt)), required_signer, key)
        directory = resolve_store_directory(store_directory)
        catalogue: ReceiptCatalogue = ReceiptStore(key, directory) if key else ReceiptBundle([], [])
        return cls(catalogue, required_signer, key, directory)

    @property
    def is_required(self) -> bool:
        """Whether the user named a receipt or a signer, so that only a trace verifies a suspect."""
        return self.required_signer is not None or self.store_directory is None

    @property
    def has_references(self) -> bool:
        return bool(self.catalogue.feature_index.keyframes)

    @property
    def damage_reports(self) -> list[str]:
        return self.catalogue.damage_reports if isinstance(self.catalogue, ReceiptStore) else []

    def describe_unsearched(self) -> NothingFoundError | None:
        """Return why some or all of the user's receipts were not searched, or None."""
        if self.damage_reports:
            damage_summary = format_name_list(self.damage_reports, 5)
            return NothingFoundError(f"some receipts could not be searched: {damage_summary}", DAMAGE_HINT)
        has_receipts = isinstance(self.catalogue, ReceiptStore) and not self.catalogue.is_empty
        if self.store_directory is None or has_receipts:
            return None
        key_description = f"for {self.key.origin}" if self.key else "without a private key"
        return NothingFoundError(
            f"there are no receipts to search in {self.store_directory} {key_description}",
            "To trace a signed copy, give the key and the receipts that made it, with --key and --receipts.",
        )

    def create_trace(self, match: ReceiptMatch, is_still_image: bool) -> Trace:
        """`is_still_image` describes the suspect."""
        fields = ReceiptFields.from_receipt(match.receipt)
        trusted_signer = self.required_signer or (self.key.address if self.key else None)
        is_video_reference = match.reference_match.reference.is_video
        spans = []
        if is_video_reference or not is_still_image:
            for interval in match.reference_match.find_marked_intervals(match.receipt):
                reference_time_range = interval.reference_time_range if is_video_reference else (None, None)
                spans.append(TracedSpan(*interval.suspect_time_range, *reference_time_range))
        return Trace(
            **vars(fields), score=match.score, confirmed=fields.signer == trusted_signer, spans=spans
        )

    def export_matches(self, matches: Sequence[ReceiptMatch], output: Output, progress: Progress) -> None:
        """Write the receipts of `matches` to `output`."""
        export_receipts(output, self.catalogue, [match.receipt for match in matches])
        progress.note(f"Wrote {output}. {EXPORT_WARNING}")
        if any(match.score < MIN_THIRD_PARTY_SCORE for match in matches):
            progress.note(
                f"A third party needs a score of at least {MIN_THIRD_PARTY_SCORE:g}, "
                "so find a less degraded copy to show them."
            )
