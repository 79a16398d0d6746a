"""The rows that `verify --sheet` draws for a trace: the work, the suspect and their difference."""

from collections.abc import Sequence

import numpy as np

from stegacli.media.image.contact_sheet import MAX_SHEET_ROWS, SheetPanel, create_difference_panel
from stegacli.media.video.color_conversion import ColorConverter
from stegacli.schemes.detections import (
    Detection,
    ReceiptDetection,
    Status,
    UntracedDetection,
    select_detections,
)
from stegacli.schemes.fingerprint.detector import ReferenceMatch
from stegacli.schemes.fingerprint.registration import warp_image_to_reference

DIFFERENCE_GAIN = 2


def build_trace_rows(detections: Sequence[Detection]) -> list[list[SheetPanel]]:
    """Return a row for each traced or recognised work among `detections`."""
    for untraced in select_detections(detections, UntracedDetection, Status.ABSENT):
        if untraced.recognised_match:
            return [_build_row(untraced.recognised_match, "no pattern")]
    detections_by_work: dict[str, list[ReceiptDetection]] = {}
    for detection in select_detections(detections, ReceiptDetection):
        detections_by_work.setdefault(detection.match.reference_match.reference.digest, []).append(detection)
    return [
        _build_row(group[0].match.reference_match, ", ".join(map(_format_score, group)))
        for group in list(detections_by_work.values())[:MAX_SHEET_ROWS]
    ]


def _build_row(match: ReferenceMatch, scores: str) -> list[SheetPanel]:
    interval = match.best_interval
    reference_image = match.reference.decode_rgb_frame(interval.initial_match.frame_index)
    converter = ColorConverter()
    suspect_image = converter.convert_to_rgb(
        converter.convert_to_av_frame(interval.initial_sample.frame, "rgb24")
    )
    warped_image, is_visible = warp_image_to_reference(
        suspect_image, interval.initial_match.homography, match.reference.size
    )
    on_dimmed_reference = np.where(is_visible, warped_image, reference_image // 4)
    on_reference = np.where(is_visible, warped_image, reference_image)
    return [
        (f"work: {match.receipts[0].statement.name}", reference_image),
        (f"suspect, placed ({scores})", on_dimmed_reference),
        create_difference_panel(reference_image, on_reference, DIFFERENCE_GAIN),
    ]


def _format_score(detection: ReceiptDetection) -> str:
    trace = detection.trace
    suffix = "" if trace.confirmed else ", unconfirmed"
    return f"{trace.recipient or 'signed'}: {trace.score:.1f}{suffix}"
