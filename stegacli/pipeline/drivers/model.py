"""Writing a model and its decoder: fitting, and then one pass over the segments for all embedders."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from stegacli.crypto.envelopes import MULTIPLE_RECIPIENTS_WARNING
from stegacli.crypto.keyring import Keyring
from stegacli.errors import InputError
from stegacli.files.container import Tensors
from stegacli.files.inputs import STDIO_PATH, Input
from stegacli.files.outputs import Output, OutputDestination
from stegacli.files.suffixes import DECODER_SUFFIX, MODEL_SUFFIX, check_suffix
from stegacli.files.transaction import OutputTransaction
from stegacli.nerv.fitting.job import TrainingJob
from stegacli.nerv.model import NervModel, write_model
from stegacli.nerv.model_video import ModelVideo
from stegacli.pipeline.drivers.protocol import Candidate, Driver, EmbedderFactory
from stegacli.progress import EmbeddingLoad
from stegacli.schemes.carriers import Carrier, ModelCarrier
from stegacli.schemes.model.decoder import HiddenImageDecoder, get_default_decoder_path
from stegacli.schemes.model.decoder_file import load_decoder, serialize_decoder
from stegacli.schemes.model.embedder import SegmentTuner
from stegacli.schemes.model.overlay import SegmentOverlay
from stegacli.schemes.model.session import ModelSession
from stegacli.schemes.protocols import ModelEmbedder

WRITE_COST_FRAMES = 4.5  # writing and reading back one frame takes as long as rendering this many


@dataclass
class ModelDriver(Driver):
    session: ModelSession
    keyring: Keyring
    model_output: Output
    decoder_destination: OutputDestination | None
    force: bool
    decoder_output: Output | None = None  # set by `start_writing`, if the model needs a decoder
    _decoder_path: Path | None = None

    def start_writing(self, cover: Carrier, transaction: OutputTransaction) -> None:
        session = self.session
        plan = session.plan
        progress = session.job.progress
        if session.image_embedder or plan.decoder_extractors or plan.decoder_opens_files:
            self.decoder_output = create_decoder_output(
                self.model_output, self.decoder_destination, self.force
            )
        recipients = self.keyring.recipients
        for note in plan.notes:
            progress.note(note)
        if self.keyring.has_public_envelope:
            progress.note(MULTIPLE_RECIPIENTS_WARNING)
        self._report_plan()
        if (plan.files and not recipients) or plan.text is not None:
            self.keyring.get_or_create_user_key(progress)  # a failure must come before the training
        if session.fitter:
            session.fitter.fit_segments()
        if self.decoder_output:
            self._decoder_path = transaction.add_file(self.decoder_output, is_secret=True)

    def write_candidates(
        self, cover: Carrier, create_embedders: EmbedderFactory, temporary_path: Path
    ) -> Iterator[Candidate]:
        session = self.session
        embedders = cast(Sequence[ModelEmbedder], create_embedders())
        job = session.job.derive_job([embedder.checkpoint_inputs for embedder in embedders])
        writer = _ModelWriter(session.model, job, embedders, session.image_segment_count, temporary_path)
        if session.image_embedder:
            session.image_embedding = session.image_embedder.embed_images(job, writer.write_model)
        else:
            writer.write_model(None)
        if self._decoder_path:
            self._write_decoder(self._decoder_path)
        yield Candidate(ModelCarrier(ModelVideo(Input(temporary_path), job.device)), embedders)

    def _report_plan(self) -> None:
        """Add the time for writing to the budget, which is then complete, and report the plan."""
        session = self.session
        model = session.model
        job = session.job
        segment_count = max(session.image_segment_count, session.plan.rewritten_segment_count)
        if session.plan.text is not None:
            segment_count = len(model.segment_ranges)
        has_layers = (
            session.image_embedder or session.plan.text is not None or model.detail_depth or model.has_shading
        )
        if has_layers or job.frame_source:
            frame_count = sum(map(len, model.segment_ranges[:segment_count]))
            job.time_budget.finalization_seconds += (
                WRITE_COST_FRAMES * frame_count * session.throughput.seconds_per_frame
            )
        job.report_plan(
            model, session.image_embedder.payload_summary if session.image_embedder else EmbeddingLoad()
        )

    def _write_decoder(self, path: Path) -> None:
        """Write the decoder, and load it again, so that the read-back uses what the user will have."""
        session = self.session
        plan = session.plan
        extractors = (
            [session.image_embedding.extractor] if session.image_embedding else plan.decoder_extractors
        )
        secret = session.attachments.secret if session.attachments and plan.decoder_opens_files else None
        decoder = HiddenImageDecoder(session.model.shape, extractors, secret)
        path.write_bytes(serialize_decoder(decoder, self.keyring.passphrase))
        session.saved_decoder = load_decoder(Input(path), session.job.device, self.keyring.passphrase)


@dataclass(frozen=True)
class _ModelWriter:
    model: NervModel
    job: TrainingJob
    embedders: Sequence[ModelEmbedder]
    tuned_segment_count: int
    path: Path

    def write_model(self, tune_segment: SegmentTuner | None) -> Input:
        """Write the segments one at a time. `tune_segment` trains new images into the first ones."""
        segment_indexes = range(len(self.model.segment_ranges))
        write_model(
            self.path, self.model, (self._build_segment(index, tune_segment) for index in segment_indexes)
        )
        return Input(self.path)

    def _build_segment(self, segment_index: int, tune_segment: SegmentTuner | None) -> Tensors:
        embedders = [embedder for embedder in self.embedders if segment_index < embedder.segment_count]
        if not embedders:
            return self.model.read_segment_tensors(segment_index)
        job = self.job.derive_job(segment_index)
        overlay = SegmentOverlay(self.model.load_segment(segment_index))
        if tune_segment and segment_index < self.tuned_segment_count:
            tune_segment(overlay, self.model.segment_ranges[segment_index], job)
        return job.resume_directory.load_or_compute(
            "finished", partial(self._embed_segment, overlay, segment_index, embedders)
        )

    def _embed_segment(
        self, overlay: SegmentOverlay, segment_index: int, embedders: Sequence[ModelEmbedder]
    ) -> Tensors:
        for embedder in embedders:
            embedder.embed_segment(overlay, segment_index)
        frame_range = self.model.segment_ranges[segment_index]
        segment_count = len(self.model.segment_ranges)
        stage = "Writing the frames"
        if segment_count > 1:
            stage += f", part {segment_index + 1} of {segment_count}"
        frame_indexes = self.job.progress.track(stage, range(len(frame_range)), len(frame_range))
        source_frames = self.job.frame_source.load_frames(frame_range) if self.job.frame_source else None
        overlay.write_layers(source_frames, frame_indexes)
        return overlay.segment.to_tensors()


def create_decoder_output(model_output: Output, destination: OutputDestination | None, force: bool) -> Output:
    """Return where the decoder goes: to `destination`, or else beside the model."""
    if destination is None:
        if model_output.path is None:
            raise InputError(
                "the model is written to a stream, so the decoder has no default path",
                "Name one with --decoder.",
            )
        destination = get_default_decoder_path(model_output.path)
    if destination == STDIO_PATH:
        raise InputError(
            "the decoder is a secret, so --decoder must be a file path", "Name one with --decoder."
        )
    if isinstance(destination, str | os.PathLike):
        if model_output.path and model_output.path.resolve() == Path(destination).resolve():
            raise InputError(f"{model_output}: is named for both model and decoder", "Give them two names.")
        check_suffix(
            destination, "a decoder", [MODEL_SUFFIX, DECODER_SUFFIX], f"Use the suffix {DECODER_SUFFIX}."
        )
    return Output.from_destination(destination, force)
