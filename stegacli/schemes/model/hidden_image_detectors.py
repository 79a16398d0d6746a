"""Finding a decoder's images in frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from stegacli.errors import NothingFoundError, format_name_list
from stegacli.media.image.image_io import Pixels
from stegacli.media.video.video import TimedFrame
from stegacli.schemes.carriers import Carrier, CarrierType, ModelCarrier
from stegacli.schemes.detections import Detection, HiddenImagesDetection, Status
from stegacli.schemes.model.decoder import (
    ExtractedImages,
    HiddenImageDecoder,
    HiddenImageExtractor,
    ImageAssembler,
)
from stegacli.schemes.protocols import Detector, FrameDetector

RENDERING_HINT = (
    "If images were hidden, they are still in the model, and in its rendering to .mkv or a directory."
)


@dataclass(frozen=True, eq=False)
class PairingDetector(Detector):
    """Tells from a model's first frame which of `extractors` belong to it."""

    scheme_name: str
    decoder: HiddenImageDecoder
    extractors: Sequence[HiddenImageExtractor]

    def detect_marks(self, carrier: Carrier) -> list[Detection]:
        if not isinstance(carrier, ModelCarrier) or self.decoder.shape.size != carrier.model.size:
            return []
        frame = carrier.model.render_frame(0)
        paired = tuple(extractor for extractor in self.extractors if extractor.extract_tiles(frame))
        if not paired:
            return []
        return [HiddenImagesDetection(scheme=self.scheme_name, status=Status.PRESENT, extractors=paired)]


class HiddenImageDetector(FrameDetector):
    """Extracts the images of `extractors`, which are some of those of `decoder`."""

    needs_rgb = True

    def __init__(
        self,
        scheme_name: str,
        carrier: Carrier,
        decoder: HiddenImageDecoder,
        extractors: Sequence[HiddenImageExtractor],
        frame_range: range | None,
    ) -> None:
        self._scheme_name = scheme_name
        self._carrier = carrier
        self._decoder = decoder
        self._extractors = tuple(extractors)
        self.frame_range = frame_range
        self._assembler = ImageAssembler(replace(decoder, extractors=extractors))

    def process_frame(self, frame: TimedFrame, frame_index: int) -> None:
        self._assembler.add_frame(cast(Pixels, frame.frame))
        self.is_finished = self._assembler.is_complete

    def get_detections(self) -> list[Detection]:
        extracted = self._renumber_images(self._assembler.extracted)
        detection = HiddenImagesDetection(
            scheme=self._scheme_name, extracted=extracted, extractors=self._extractors
        )
        if extracted.images:
            return [detection]
        status = Status.PRESENT if extracted.frame_positions else Status.ABSENT
        cause, hint = self._explain_absence(is_paired=status is Status.PRESENT)
        error = NothingFoundError(f"{self._carrier.source}: nothing found: {cause}", hint)
        return [replace(detection, status=status, error=error)]

    def _renumber_images(self, extracted: ExtractedImages) -> ExtractedImages:
        """Index the images by their position in the whole decoder."""
        owners = [extractor for extractor in self._decoder.extractors for _ in extractor.part.pictures]
        selected_ids = set(map(id, self._extractors))
        indexes = [index for index, owner in enumerate(owners) if id(owner) in selected_ids]
        return ExtractedImages(
            images={indexes[index]: pixels for index, pixels in extracted.images.items()},
            frame_positions=extracted.frame_positions,
            first_frame_indices={
                indexes[index]: frame for index, frame in extracted.first_frame_indices.items()
            },
        )

    def _explain_absence(self, is_paired: bool) -> tuple[str, str]:
        """Return the likeliest cause for which no image was extracted, and a hint."""
        metadata = self._carrier.video.metadata
        if frames := self.frame_range:
            cause = f"frames {frames.start}:{frames.stop} hold no complete hidden image for this decoder"
            return cause, "Try without --frames."
        if is_paired:
            names = format_name_list(self._decoder.get_output_names())
            return (
                f"its frames match the decoder, but hold no complete hidden image; missing: {names}",
                RENDERING_HINT,
            )
        if not metadata.is_lossless:
            cause = f"it is a lossy copy ({metadata.format}), and lossy compression erases hidden images"
            return cause, RENDERING_HINT
        if metadata.size != self._decoder.shape.size:
            return (
                "it is {}×{}, and the decoder's model is {}×{}".format(
                    *metadata.size, *self._decoder.shape.size
                ),
                "Check that the two belong together. Resizing erases hidden images; "
                "the model still has them.",
            )
        if self._carrier.type is CarrierType.MODEL:
            return "it was not paired with this decoder", "A decoder opens only the model written with it."
        cause = "it was not paired with this decoder, or has been through lossy compression or an edit"
        return cause, RENDERING_HINT
