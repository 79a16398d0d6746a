"""Joining what the two methods for hidden images have extracted."""

from collections.abc import Iterable

from stegacli.schemes.detections import Detection, HiddenImagesDetection
from stegacli.schemes.model.decoder import ExtractedImages


def merge_extracted_images(detections: Iterable[Detection]) -> ExtractedImages:
    """Return the hidden images of all `detections`, and the frames in which they were found."""
    merged = ExtractedImages()
    for detection in detections:
        if isinstance(detection, HiddenImagesDetection) and detection.extracted:
            merged.images |= detection.extracted.images
            merged.frame_positions |= detection.extracted.frame_positions
            merged.first_frame_indices |= detection.extracted.first_frame_indices
    return merged
