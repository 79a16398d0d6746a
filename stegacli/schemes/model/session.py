"""The state that the schemes and the driver share while one model is written."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from stegacli.errors import InputError
from stegacli.nerv.fitting.job import TrainingJob
from stegacli.nerv.fitting.time_budget import ThroughputEstimate
from stegacli.nerv.fitting.video_fitting import VideoFitter
from stegacli.nerv.model import NervModel
from stegacli.schemes.attachments import bundle
from stegacli.schemes.attachments.image_names import NamedImage
from stegacli.schemes.attachments.media_compression import MediaCompressor
from stegacli.schemes.detections import (
    Detection,
    FilesDetection,
    HiddenImagesDetection,
    SignatureDetection,
    Status,
    select_detections,
)
from stegacli.schemes.model.decoder import HiddenImageDecoder
from stegacli.schemes.model.embedder import HiddenImageEmbedder, HiddenImageEmbedding
from stegacli.schemes.model.plan import ModelChanges, ModelContents, ModelPlan, plan_model
from stegacli.schemes.model.presets import ModelPreset
from stegacli.schemes.model.weight_qim.attachments import ModelAttachments
from stegacli.schemes.model.weight_qim.capacity import get_attachment_capacity_bytes
from stegacli.schemes.requests import DecoderFile, EmbedRequest


@dataclass(frozen=True)
class ModelInputs:
    """What the user gives for a model, apart from a signature."""

    images: list[NamedImage]
    files: bundle.AttachmentFiles
    compressor: MediaCompressor  # of the hidden videos, which become attachments beside `files`
    precision: str | None

    @property
    def has_files(self) -> bool:
        return bool(self.files) or not self.compressor.is_empty


@dataclass
class ModelSession:
    inputs: ModelInputs
    preset: ModelPreset
    job: TrainingJob
    model: NervModel
    fitter: VideoFitter | None  # None if `model` is fitted already
    throughput: ThroughputEstimate
    cover_decoder: DecoderFile | None = None
    # Set while planning.
    new_file_names: list[str] = field(default_factory=list)
    image_embedder: HiddenImageEmbedder | None = None
    _plan: ModelPlan | None = None
    # Set while writing.
    attachments: ModelAttachments | None = None
    image_embedding: HiddenImageEmbedding | None = None
    saved_decoder: HiddenImageDecoder | None = None

    @classmethod
    def from_job(
        cls,
        job: TrainingJob,
        preset: ModelPreset,
        inputs: ModelInputs,
        fitted_model: NervModel | None,
        cover_decoder: DecoderFile | None,
    ) -> "ModelSession":
        """Without `fitted_model`, size a model for the source of `job`. It is not fitted yet."""
        if fitted_model:
            fitter = None
            model = fitted_model
            throughput = ThroughputEstimate(preset, model.shapes[0], job.device)
        else:
            fitter = VideoFitter(job, "compact" if inputs.precision == "compact" else "float16")
            model = fitter.model
            throughput = fitter.throughput
        # The fit resumes whatever is hidden in it. All later work depends on that.
        image_digests = [(image.name, image.source.compute_digest()) for image in inputs.images]
        hiding_job = job.derive_job(job.settings.paper, image_digests)
        return cls(inputs, preset, hiding_job, model, fitter, throughput, cover_decoder)

    @property
    def plan(self) -> ModelPlan:
        assert self._plan is not None
        return self._plan

    @property
    def has_signature(self) -> bool:
        return self.fitter is None and self.model.has_shading

    @property
    def image_segment_count(self) -> int:
        """How many of the first segments get new images."""
        frame_count = self.image_embedder.frame_count if self.image_embedder else 0
        return sum(frame_range.start < frame_count for frame_range in self.model.segment_ranges)

    def get_or_create_plan(self, request: EmbedRequest, existing: Sequence[Detection]) -> ModelPlan:
        """The first call also gives the model its planned precision."""
        if self._plan is None:
            contents = self._collect_contents(request, existing)
            changes = self._collect_changes(request, contents)
            model = self.model
            self._plan = plan_model(str(model.source), model.shapes, model.precision, contents, changes)
            model.precision = self._plan.precision
        return self._plan

    def _collect_contents(self, request: EmbedRequest, existing: Sequence[Detection]) -> ModelContents:
        hidden_images = select_detections(existing, HiddenImagesDetection, Status.PRESENT)
        attached = select_detections(existing, FilesDetection, Status.PRESENT)
        signatures = select_detections(existing, SignatureDetection)
        # Of several signatures, one that differs from the new text decides.
        new_text = request.signature.text if request.signature else None
        signature = min(signatures, key=lambda detection: detection.text == new_text, default=None)
        return ModelContents(
            extractors=[extractor for detection in hidden_images for extractor in detection.extractors],
            signature=(signature.text, signature.key) if signature and signature.key else None,
            attachments=cast(ModelAttachments, attached[0].state) if attached else None,
            has_damaged_attachments=bool(select_detections(existing, FilesDetection, Status.DAMAGED)),
            has_shading=self.has_signature,
        )

    def _collect_changes(self, request: EmbedRequest, contents: ModelContents) -> ModelChanges:
        inputs = self.inputs
        keyring = request.keyring
        files = inputs.files if inputs.compressor.is_empty else self._fit_hidden_videos(request, contents)
        self.new_file_names = list(files)
        # Stretching a passphrase takes time, and images alone need no key.
        needs_key = files or request.signature or contents.attachments
        return ModelChanges(
            text=request.signature.text if request.signature else None,
            files=bundle.encrypt_for_recipients(files, keyring.recipients),
            key=keyring.find_user_key() if needs_key else None,
            recipients=keyring.recipients,
            precision=inputs.precision,
            has_passphrase=keyring.passphrase is not None,
            is_fine_tuning=self.preset.is_fine_tuning and bool(inputs.images),
            has_hidden_media=bool(inputs.images) or not inputs.compressor.is_empty,
        )

    def _fit_hidden_videos(self, request: EmbedRequest, contents: ModelContents) -> bundle.AttachmentFiles:
        """Return all new attachments. Frames cannot hold a video's audio and timing, so the weights do."""
        free_bytes = get_attachment_capacity_bytes(self.model.shapes, self.inputs.precision or "float32")
        free_bytes -= bundle.get_envelope_overhead_bytes(request.keyring.recipients)
        if contents.attachments:
            free_bytes -= len(bundle.pack_files(contents.attachments.files))
        free_bytes = max(0, free_bytes)

        def create_capacity_error(required_bytes: int) -> InputError:
            return InputError(
                f"{self.model.source}: the model holds {free_bytes:,} bytes; "
                f"this takes {required_bytes:,} or more",
                "Hide less, or fit the video with a larger --size.",
            )

        if unchanged := self.inputs.compressor.collect_unchanged_files():
            files, _ = unchanged
            if len(bundle.pack_files(files)) <= free_bytes:
                return files
        files, _ = self.inputs.compressor.compress_to_capacity(free_bytes, create_capacity_error)
        return files
