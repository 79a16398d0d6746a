"""Running the schemes' detectors.

Verification, extraction, the conflict check and the read-back all use this.
"""

import copy
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import copy_context
from dataclasses import replace
from threading import Event
from typing import TypeGuard

from threadpoolctl import threadpool_limits

from stegacli.schemes.carriers import Carrier, CarrierType
from stegacli.schemes.detections import Detection, Status
from stegacli.schemes.protocols import Detector, FrameDetector, Scheme
from stegacli.schemes.requests import DetectionContext
from stegacli.threads import WORKER_COUNT

AnyDetector = Detector | FrameDetector


def detect_marks(carrier: Carrier, schemes: Iterable[Scheme], context: DetectionContext) -> list[Detection]:
    """Return what the detectors of `schemes` find in `carrier`, in the order of `schemes`.

    Unless `context.is_exhaustive`, the search ends at the first mark that is found.
    """
    context = replace(context, stop_event=Event())
    detectors = [detector for scheme in schemes for detector in scheme.create_detectors(carrier, context)]
    results = _run_detectors(carrier, detectors, context, stop_at_first=not context.is_exhaustive)
    # Two searches of one scheme can find the same mark.
    detections: list[Detection] = []
    for detector in detectors:
        detections += [detection for detection in results.get(detector, []) if detection not in detections]
    return detections


def detect_marks_together(
    carrier: Carrier, searches: Sequence[tuple[Scheme, DetectionContext]]
) -> list[list[Detection]]:
    """Return the detections of each scheme under its context. A video is decoded once for all of them."""
    if carrier.type is CarrierType.IMAGE or not searches:
        return [detect_marks(carrier, [scheme], context) for scheme, context in searches]
    groups = [scheme.create_detectors(carrier, context) for scheme, context in searches]
    detectors = [detector for group in groups for detector in group]
    _, first_context = searches[0]
    results = _run_detectors(carrier, detectors, first_context, stop_at_first=False)
    return [[detection for detector in group for detection in results[detector]] for group in groups]


def _run_detectors(
    carrier: Carrier, detectors: Sequence[AnyDetector], context: DetectionContext, stop_at_first: bool
) -> dict[AnyDetector, list[Detection]]:
    """Return the detections of each detector that ran."""
    frame_detectors = [detector for detector in detectors if _is_frame_detector(detector)]
    other_detectors = [detector for detector in detectors if _is_random_access_detector(detector)]
    # The matrices are small, and idle BLAS threads would spin against the decoder's threads.
    with threadpool_limits(1, "blas"):
        if carrier.type is not CarrierType.IMAGE:
            return _scan_video(carrier, other_detectors, frame_detectors, context, stop_at_first)
        if stop_at_first:
            results = _find_first_mark(carrier, other_detectors, context)
            return results | _scan_video(carrier, [], frame_detectors, context, stop_at_first)
        with ThreadPoolExecutor(WORKER_COUNT) as pool:
            # Later schemes are slower, and starting them first balances the threads.
            futures = {
                detector: pool.submit(copy_context().run, detector.detect_marks, carrier)
                for detector in reversed(other_detectors)
            }
            results = _scan_video(carrier, [], frame_detectors, context, stop_at_first)
        return results | {detector: future.result() for detector, future in futures.items()}


def _scan_video(
    carrier: Carrier,
    detectors: Sequence[Detector],
    frame_detectors: Sequence[FrameDetector],
    context: DetectionContext,
    stop_at_first: bool,
) -> dict[AnyDetector, list[Detection]]:
    """Run `detectors` in turn, and feed `frame_detectors` from one decoding, which the former may share."""
    if not frame_detectors:
        return {detector: detector.detect_marks(carrier) for detector in detectors}
    from stegacli.pipeline.frame_scan import FrameScan  # FFmpeg is slow to import

    frame_ranges = dict.fromkeys([None, *(detector.frame_range for detector in frame_detectors)])
    scans = [
        FrameScan(
            carrier.video,
            [detector for detector in frame_detectors if detector.frame_range == frame_range],
            frame_range,
        )
        for frame_range in frame_ranges
    ]
    scanned_carrier = copy.copy(carrier)
    scanned_carrier.video = scans[0]
    results: dict[AnyDetector, list[Detection]] = {}
    for detector in detectors:
        results[detector] = detector.detect_marks(scanned_carrier)
    for scan in scans:
        # A model is rendered by torch, which has threads of its own.
        scan.finish_scan(context.progress, stop_at_first, prefetch=carrier.type is CarrierType.VIDEO)
    return results | {detector: detector.get_detections() for detector in frame_detectors}


def _find_first_mark(
    carrier: Carrier, detectors: Sequence[Detector], context: DetectionContext
) -> dict[AnyDetector, list[Detection]]:
    """Run the fast detectors in turn, and then the slow ones side by side, until one finds a mark."""
    results: dict[AnyDetector, list[Detection]] = {}
    for detector in detectors:
        if not detector.is_slow:
            results[detector] = detector.detect_marks(carrier)
            if _has_mark(results[detector], context):
                return results
    with ThreadPoolExecutor(WORKER_COUNT) as pool:
        slow_detectors = {
            pool.submit(copy_context().run, detector.detect_marks, carrier): detector
            for detector in reversed(detectors)
            if detector.is_slow
        }
        for future in as_completed(slow_detectors):
            results[slow_detectors[future]] = future.result()
            if _has_mark(future.result(), context):
                context.stop_event.set()
                pool.shutdown(cancel_futures=True)
                break
    return results


def _has_mark(detections: Iterable[Detection], context: DetectionContext) -> bool:
    expected_status = Status.EXTRACTED if context.extract_payload else Status.PRESENT
    return any(detection.status is expected_status for detection in detections)


def _is_frame_detector(detector: AnyDetector) -> TypeGuard[FrameDetector]:
    return hasattr(detector, "process_frame")


def _is_random_access_detector(detector: AnyDetector) -> TypeGuard[Detector]:
    return not _is_frame_detector(detector)
