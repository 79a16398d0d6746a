"""Arbitration of competing claims. A reference can carry only the pattern of an earlier receipt."""

from stegacli.errors import NothingFoundError
from stegacli.files.inputs import Input
from stegacli.schemes.fingerprint.catalogue import load_receipts
from stegacli.schemes.fingerprint.detector import trace_reference
from stegacli.schemes.fingerprint.reference import Reference


def explain_failed_claim(
    claim_source: Input, user_reference: Reference | None, source_name: str
) -> NothingFoundError:
    """Explain why the reference in the exported receipt `claim_source` carries none of the user's patterns.

    `user_reference` is the user's reference with the same content, if there is one, and `source_name` is its
    name. It is tested in the opposite direction, for the pattern of the claim.
    """
    claim = load_receipts(claim_source)
    if user_reference is None:
        claimed_reference = next(iter(claim.references.values()))
        width, height = claimed_reference.size
        return NothingFoundError(
            f"{claim_source}: undecided: its small copy of {width}×{height} shows no work of these receipts",
            "A claim proves nothing if its small copy is smaller or more degraded than the disputed work.",
        )
    if trace_reference(claim, user_reference):
        return NothingFoundError(
            f"{claim_source}: is the earlier claim: the small copy of {source_name} carries its pattern",
            f"Whoever signed {source_name} had a copy that was made with this receipt.",
        )
    return NothingFoundError(
        f"{claim_source}: undecided: it shows {source_name}, "
        "and neither small copy carries the other's pattern",
        "Try every receipt of the work. Otherwise only the dates on which the ids were published can decide.",
    )
