"""Fitting files into an ordinary video's capacity, and embedding them in its frames."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import cast

from stegacli.crypto.envelopes import MULTIPLE_RECIPIENTS_WARNING
from stegacli.crypto.keyring import Keyring
from stegacli.crypto.keys import Key
from stegacli.errors import InputError, ReadBackError
from stegacli.media.video.color_conversion import ColorConverter
from stegacli.media.video.video import TimedFrame
from stegacli.progress import Progress
from stegacli.schemes.attachments import bundle
from stegacli.schemes.attachments.media_compression import MIN_COMPRESSED_PSNR_DB, HiddenFile, MediaCompressor
from stegacli.schemes.carriers import Carrier
from stegacli.schemes.detections import Detection, FilesDetection, Status, select_detections
from stegacli.schemes.protocols import EmbeddingPlan, Expectation, FrameEmbedder
from stegacli.schemes.reports import FilesReport
from stegacli.schemes.requests import DetectionContext, EmbedRequest
from stegacli.schemes.video.data_qim.embedder import VideoQimEmbedder, generate_frame_offsets
from stegacli.schemes.video.data_qim.layout import CIPHER, KeyedDither, StripeLayout
from stegacli.schemes.video.data_qim.planner import LEVEL_PROFILES, VideoQimChannel, VideoQimPlanner
from stegacli.schemes.video.data_qim.trial_encoding import TrialEncoder, count_frames_per_message


def get_planner(cover: Carrier, level: str, progress: Progress) -> VideoQimPlanner:
    """Return the planner for `level`. Both levels share the excerpts on which marks are tried."""
    trial_encoder = cover.load_or_compute("trial encoder", lambda: TrialEncoder(cover.video, progress))
    return cover.load_or_compute(f"planner for {level}", lambda: VideoQimPlanner(trial_encoder, level))


@dataclass(frozen=True)
class DataQimPlan(EmbeddingPlan):
    scheme_name: str
    cover: Carrier
    request: EmbedRequest
    file_names: list[str]
    hidden_files: list[HiddenFile]
    stored_files: bundle.AttachmentFiles  # the files, or their envelope
    packed: bytes
    channel: VideoQimChannel

    def create_embedder(self, copy_index: int) -> FrameEmbedder:
        keyring = self.request.keyring
        if keyring.has_public_envelope:
            self.request.progress.note(MULTIPLE_RECIPIENTS_WARNING)
        return _DataQimFrameEmbedder(self, keyring.get_or_create_payload_key(self.request.progress))


def plan_files(
    scheme_name: str, level: str, cover: Carrier, request: EmbedRequest, compressor: MediaCompressor
) -> DataQimPlan:
    """Plan for the unchanged files if they fit, and otherwise with the hidden media compressed."""
    planner = get_planner(cover, level, request.progress)
    recipients = request.keyring.recipients
    envelope_bytes = bundle.get_envelope_overhead_bytes(recipients)

    def try_plan(files: bundle.AttachmentFiles, hidden_files: list[HiddenFile]) -> DataQimPlan | None:
        stored_files = bundle.encrypt_for_recipients(files, recipients)
        packed = bundle.pack_files(stored_files)
        channel = planner.choose_channel(len(packed))
        if channel is None:
            return None
        return DataQimPlan(
            scheme_name, cover, request, list(files), hidden_files, stored_files, packed, channel
        )

    def create_error(required_bytes: int) -> InputError:
        return _create_capacity_error(
            cover, level, required_bytes + envelope_bytes, compressor.is_empty, request.progress
        )

    unchanged = compressor.collect_unchanged_files()
    plan = try_plan(*unchanged) if unchanged else None
    if plan is None:
        plan = try_plan(
            *compressor.compress_to_capacity(planner.capacity_bytes - envelope_bytes, create_error)
        )
    assert plan is not None
    return plan


def _create_capacity_error(
    cover: Carrier, level: str, required_bytes: int, is_exact: bool, progress: Progress
) -> InputError:
    capacities = {name: get_planner(cover, name, progress).capacity_bytes for name in LEVEL_PROFILES}
    available = " and ".join(f"{size:,} bytes with --survive {name}" for name, size in capacities.items())
    required = f"{required_bytes:,} compressed"
    if not is_exact:
        required = f"{required_bytes:,} or more at {MIN_COMPRESSED_PSNR_DB} dB"
    seconds = (
        get_planner(cover, level, progress).estimate_required_frames(required_bytes) / cover.video.frame_rate
    )
    hint = "Use a larger or longer video."
    if seconds:
        hint = f"Send less, or use {seconds + 0.5:,.0f} seconds of such video."
    if capacities["none"] >= required_bytes:
        hint += " If the file will be passed on unchanged, use --survive none."
    return InputError(f"{cover.source}: has capacity for {available}; this takes {required}", hint)


class _DataQimFrameEmbedder(FrameEmbedder):
    def __init__(self, plan: DataQimPlan, key: Key) -> None:
        self._plan = plan
        self._key = key
        self._embedder = VideoQimEmbedder(plan.channel.grid, plan.channel.strength)

    def embed_frames(self, frames: Iterable[TimedFrame]) -> Iterator[TimedFrame]:
        plan = self._plan
        dither = KeyedDither(self._key)
        ciphertext = CIPHER.encrypt(dither.secret, plan.packed)
        layout = StripeLayout(plan.channel.plan_header(len(ciphertext)))
        message_offsets = generate_frame_offsets(layout, dither, ciphertext)
        frames_per_message = count_frames_per_message(plan.cover.video, plan.channel.grid.level)
        converter = ColorConverter()
        for frame_index, frame in enumerate(frames):
            if frame_index % frames_per_message == 0:
                offsets = next(message_offsets)
            yield frame._replace(frame=self._embedder.embed_frame(converter.ensure_yuv(frame.frame), offsets))

    def list_expectations(self, copy: Carrier) -> list[Expectation]:
        context = DetectionContext(Keyring.from_keys([self._key]), progress=self._plan.request.progress)
        return [Expectation(self._plan.scheme_name, context, self._check_files)]

    def _check_files(self, detections: list[Detection]) -> FilesReport:
        plan = self._plan
        # An envelope is only PRESENT, since the sender cannot open it.
        actual = select_detections(detections, FilesDetection, Status.EXTRACTED, Status.PRESENT)
        if [cast(bundle.ExtractedAttachments, detection.state).files for detection in actual] != [
            plan.stored_files
        ]:
            raise ReadBackError(
                f"{plan.cover.source}: the files did not read back, so nothing was written",
                "Send less, or use a video that has not carried files before.",
            )
        return FilesReport(plan.file_names, plan.hidden_files, len(plan.packed), self._embedder.psnr_db)
