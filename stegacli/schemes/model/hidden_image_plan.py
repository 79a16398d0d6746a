"""Reading back the new and the kept images of one method."""

from collections.abc import Sequence
from dataclasses import dataclass

from stegacli.crypto.keyring import Keyring
from stegacli.errors import format_name_list
from stegacli.schemes.carriers import Carrier
from stegacli.schemes.detections import Detection
from stegacli.schemes.model.decoder import HiddenImageDecoder, HiddenImageExtractor
from stegacli.schemes.model.extracted_images import merge_extracted_images
from stegacli.schemes.model.losses import create_read_back_error
from stegacli.schemes.model.quality import TRAIN_LONGER_HINT, measure_images
from stegacli.schemes.model.session import ModelSession
from stegacli.schemes.protocols import EmbeddingPlan, Expectation, ModelEmbedder
from stegacli.schemes.reports import HiddenImagesReport
from stegacli.schemes.requests import DecoderFile, DetectionContext


@dataclass
class HiddenImagePlan(EmbeddingPlan, ModelEmbedder):
    """New images are trained across segments, so the driver runs `session.image_embedder` around its pass."""

    scheme_name: str
    session: ModelSession
    kept_extractors: Sequence[HiddenImageExtractor]
    has_new_images: bool

    def create_embedder(self, copy_index: int) -> ModelEmbedder:
        self.segment_count = self.session.image_segment_count if self.has_new_images else 0
        return self

    def list_expectations(self, copy: Carrier) -> list[Expectation]:
        decoder_file = DecoderFile(copy.source, self._build_decoder())
        context = DetectionContext(Keyring.from_keys([]), decoder_file, progress=self.session.job.progress)
        return [Expectation(self.scheme_name, context, self._check_images)]

    def _build_decoder(self) -> HiddenImageDecoder:
        """Return a decoder for the kept images and then the new ones.

        It is the saved one, if that has them.
        """
        saved_decoder = self.session.saved_decoder
        if saved_decoder and self.session.plan.decoder_extractors:
            return saved_decoder
        new_extractors = saved_decoder.extractors if saved_decoder and self.has_new_images else ()
        return HiddenImageDecoder(self.session.model.shape, [*self.kept_extractors, *new_extractors])

    def _check_images(self, detections: list[Detection]) -> HiddenImagesReport:
        session = self.session
        images = merge_extracted_images(detections).images
        names = self._build_decoder().get_output_names()
        if missing_names := [name for index, name in enumerate(names) if index not in images]:
            raise create_read_back_error(format_name_list(missing_names), TRAIN_LONGER_HINT)
        kept_count = sum(len(extractor.part.pictures) for extractor in self.kept_extractors)
        if not (self.has_new_images and session.image_embedder and session.saved_decoder):
            return HiddenImagesReport(kept_count, [], None)
        new_images = [images[index] for index in range(kept_count, len(names))]
        new_names = session.saved_decoder.get_output_names(
            session.attachments.files if session.attachments else ()
        )
        measured = measure_images(new_images, new_names, session.inputs.images, session.image_embedder)
        return HiddenImagesReport(kept_count, measured, session.image_embedding)
