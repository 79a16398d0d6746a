"""Verification, for any carrier.

carrier ─► every scheme's detectors ─► detections ─► comparison with originals ─► verdict
"""

from collections.abc import Sequence
from dataclasses import dataclass

from stegacli.pipeline.comparison import Comparison, compare_with_originals
from stegacli.pipeline.detection import detect_marks
from stegacli.pipeline.extraction import warn_about_untrusted_files
from stegacli.pipeline.search_summary import summarize_search
from stegacli.pipeline.verdict import Verdict, VerifyRequest, decide_verdict
from stegacli.schemes.attachments.image_names import NamedImage
from stegacli.schemes.carriers import Carrier
from stegacli.schemes.detections import Detection
from stegacli.schemes.registry import get_schemes
from stegacli.schemes.requests import DetectionContext


@dataclass(frozen=True)
class Verification:
    detections: list[Detection]
    comparison: Comparison
    verdict: Verdict


def verify_carrier(
    carrier: Carrier, context: DetectionContext, originals: Sequence[NamedImage], exports_receipt: bool
) -> Verification:
    detections = detect_marks(carrier, get_schemes(carrier.type), context)
    warn_about_untrusted_files(detections, context.progress)
    comparison = compare_with_originals(detections, originals, context)
    receipts = context.receipts
    request = VerifyRequest(
        summarize_search(carrier, context, detections),
        comparison,
        requires_trace=receipts is not None and receipts.is_required,
        required_signer=receipts.required_signer if receipts else None,
        exports_receipt=exports_receipt,
    )
    return Verification(detections, comparison, decide_verdict(detections, request))
