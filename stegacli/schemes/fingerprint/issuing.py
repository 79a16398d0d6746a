"""Issuing receipts, and judging whether their copies can be traced."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from stegacli.crypto.keyring import Keyring
from stegacli.files.inputs import PathLike
from stegacli.progress import Progress
from stegacli.schemes.fingerprint.catalogue import ReceiptBundle
from stegacli.schemes.fingerprint.features import COORDINATE_SCALE
from stegacli.schemes.fingerprint.reference import Reference
from stegacli.schemes.fingerprint.statement import Receipt
from stegacli.schemes.fingerprint.store import ReceiptStore, resolve_store_directory
from stegacli.schemes.fingerprint.traces import ReceiptSource

# The scores that an unedited copy needs to survive heavy edits. A video is scored on its first seconds.
MIN_ROBUST_IMAGE_SCORE = 35
MIN_ROBUST_VIDEO_SCORE = 25
MIN_ROBUST_FRAME_PIXELS = 100_000
# The reference is divided into a grid of regions. A crop to one region can be registered only if that
# region has enough features.
CROP_REGIONS_PER_SIDE = 3
MIN_FEATURES_PER_REGION = 5
MAX_FEATURELESS_FRACTION = 0.5


class ReceiptIssuer:
    """Issues the receipts of one command, all with `text`. The first one may create the personal key."""

    def __init__(
        self, keyring: Keyring, store_directory: PathLike | None, text: str, progress: Progress
    ) -> None:
        self.text = text
        self.store_directory = resolve_store_directory(store_directory)
        self._keyring = keyring
        self._progress = progress
        self._has_issued = False

    @cached_property
    def store(self) -> ReceiptStore:
        return ReceiptStore(self._keyring.get_or_create_user_key(self._progress), self.store_directory)

    @property
    def existing_receipts(self) -> ReceiptSource:
        """The receipts that existed when the command started."""
        return ReceiptSource(self.store if self._keyring.find_user_key() else ReceiptBundle([], []))

    def issue_receipts(
        self, reference: Reference, work_name: str, recipients: Sequence[str | None]
    ) -> list[Receipt]:
        """Return a new receipt for each of `recipients`. Nothing is stored yet."""
        if not self._has_issued:
            migrate_store(self.store, self._progress)
            self._has_issued = True
        key = self._keyring.get_or_create_user_key(self._progress)
        return [
            Receipt.from_reference(key, reference, work_name, self.text, recipient)
            for recipient in recipients
        ]

    def report_store(self) -> None:
        """Name any damage in the store, and its location on first use. Call this after the commit."""
        if not self._has_issued:
            return
        for damage_report in self.store.damage_reports:
            self._progress.note(f"An earlier receipt cannot be read: {damage_report}.")
        if self.store.is_empty:  # a store object does not see the receipts that were added through it
            key = self._keyring.get_or_create_user_key(self._progress)
            self._progress.note(f"Your receipts are in {self.store.directory}, encrypted with {key.origin}.")
            self._progress.note("Back them up with the key: a copy cannot be traced without its receipt.")


def migrate_store(store: ReceiptStore, progress: Progress) -> None:
    """Copy the version 1 receipts of `store` into the current format, and report their number."""
    if receipt_count := store.migrate_receipts():
        progress.note(
            f"Copied {receipt_count:,} receipts from {store.sqlite_stores[0].path} into the current format, "
            "in which stores merge. That file is unchanged."
        )


def describe_weakness(bundle: ReceiptBundle, score: float) -> str:
    """Return why edited copies of the only reference in `bundle` may be untraceable, or an empty string.

    `score` is that of an unedited copy.
    """
    (reference,) = bundle.references.values()
    width, height = reference.size
    is_small_video = reference.is_video and width * height < MIN_ROBUST_FRAME_PIXELS
    min_score = MIN_ROBUST_VIDEO_SCORE if reference.is_video else MIN_ROBUST_IMAGE_SCORE
    if is_small_video or score < min_score:
        return "it is too small or plain for hard edits"
    if _compute_featureless_fraction(bundle, reference) > MAX_FEATURELESS_FRACTION:
        return "it has too little detail for a crop to be recognised"
    return ""


def _compute_featureless_fraction(bundle: ReceiptBundle, reference: Reference) -> float:
    """Return the fraction of the regions of `reference` with too few features to register a crop."""
    features = np.concatenate([keyframe.features for keyframe in bundle.keyframes[reference.digest]])
    coordinate_ranges = [(0, COORDINATE_SCALE * side / max(reference.size)) for side in reference.size]
    feature_counts, _, _ = np.histogram2d(
        features["x"], features["y"], CROP_REGIONS_PER_SIDE, coordinate_ranges
    )
    return float((feature_counts < MIN_FEATURES_PER_REGION).mean())
