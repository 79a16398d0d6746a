"""The receipts suite: edits recipients' copies, and traces them among all the signed references."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from stegacli.api.sign import SignedCopy, sign
from stegacli.benchmark.context import BenchmarkContext, locate_sample_video
from stegacli.benchmark.tables import Row, Table
from stegacli.crypto.keys import Key
from stegacli.files.inputs import Input
from stegacli.media.distortions import treat
from stegacli.media.image.image_io import Pixels, get_image_size, read_srgb_pixels
from stegacli.media.image.tagged_image import TaggedImage
from stegacli.media.video.planes import Frame
from stegacli.media.video.playback import PlaybackMetadata
from stegacli.media.video.reader import open_video
from stegacli.media.video.video import TimedFrame
from stegacli.media.video.writer import encode_mp4_in_memory
from stegacli.progress import NO_PROGRESS
from stegacli.schemes.fingerprint.detector import FingerprintDetector
from stegacli.schemes.fingerprint.scoring import PatternScorer
from stegacli.schemes.fingerprint.store import ReceiptStore


@dataclass(frozen=True)
class VideoEdit:
    """An excerpt of a video that is downscaled, distorted frame by frame, and encoded with x264."""

    crf: int
    distortions: tuple[str, ...] = ()
    max_height: int | None = None
    duration_seconds: float = 2
    speed: float = 1.0


SIGNATURE_TEXT = "© 2027 Example Studio"
RECIPIENTS = ("a", "b", "c", "d", "e")
IMAGE_EDITS = {
    "JPEG 15": ["jpeg_15"],
    "a quarter of the size, JPEG 70": ["resize_25", "jpeg_70"],
    "a tenth of the area, JPEG 75": ["tenth", "jpeg_75"],
    "9:16, graded, mirrored, JPEG twice": ["story", "grade", "mirror", "jpeg_70", "resize_80", "jpeg_60"],
    "turned by 30°, JPEG 60": ["turn_30", "jpeg_60"],
    "a simulated camera, JPEG 75": ["camera", "jpeg_75"],
    "a 5×5 median, JPEG 75": ["median", "jpeg_75"],
    "half the area, brightness 1.2, JPEG 50": ["half", "brightness_120", "jpeg_50"],
    "a sticker, in a page, JPEG 60": ["sticker", "screenshot", "jpeg_60"],
}
VIDEO_EDITS = {
    "half the area, brightness 1.2, CRF 30": VideoEdit(crf=30, distortions=("half", "brightness_120")),
    "360 lines, CRF 33": VideoEdit(crf=33, max_height=360),
    "9:16, graded, mirrored, CRF 30": VideoEdit(crf=30, distortions=("story", "grade", "mirror")),
    "in a page, CRF 28": VideoEdit(crf=28, distortions=("screenshot",), max_height=360),
    "a simulated camera, CRF 28": VideoEdit(crf=28, distortions=("camera",), max_height=360),
    "a tenth faster, CRF 28": VideoEdit(crf=28, max_height=360, speed=1.1),
    "CRF 40": VideoEdit(crf=40, duration_seconds=4),
}
COLLUDER_COUNT = 4
EXCERPT_START_SECONDS = 0.7
NOMINAL_FRAME_SECONDS = 0.04
SEED_BYTES = 32
FULL_RANDOM_SEED_COUNT = 100_000
QUICK_RANDOM_SEED_COUNT = 2000


@dataclass(frozen=True)
class TracingOutcome:
    min_score: float  # The lowest score of an expected receipt, or 0 if its reference was not recognised.
    is_traced: bool  # Whether every expected receipt matched.
    false_match_count: int


class TracingEvaluator:
    """Traces suspects against one store, and keeps a scorer of each for the test with random seeds."""

    def __init__(self, store: ReceiptStore) -> None:
        self._store = store
        self.scorers: list[PatternScorer] = []

    def trace_suspect(
        self, frames: Iterable[tuple[Frame, float]], source_copies: list[SignedCopy]
    ) -> TracingOutcome:
        """Trace `frames`, each with its time in seconds, which were derived from `source_copies`."""
        detector = FingerprintDetector(self._store, is_quick=source_copies[0].frames > 1)
        for frame, seconds in frames:
            detector.add_frame(frame, seconds, seconds + NOMINAL_FRAME_SECONDS)
        reference_matches = detector.get_reference_matches()
        if reference_matches:
            self.scorers.append(reference_matches[0].scorer)

        expected_ids = {copy.receipt for copy in source_copies}
        expected_scores = []
        for match in reference_matches:
            for receipt in match.receipts:
                if receipt.seed.hex() in expected_ids:
                    expected_scores.append(match.scorer.compute_score(receipt.seed))
        matched_ids = {match.receipt.seed.hex() for match in detector.find_receipt_matches()}
        return TracingOutcome(
            min_score=min(expected_scores, default=0),
            is_traced=expected_ids <= matched_ids,
            false_match_count=len(matched_ids - expected_ids),
        )


def run_suite(context: BenchmarkContext) -> Iterator[Table]:
    key = Key.new()
    store_directory = context.allocate_path()

    def sign_copies(source: Input, output: Path, recipients: tuple[str, ...]) -> list[SignedCopy]:
        return sign(
            source.path, SIGNATURE_TEXT, output, recipients=recipients, receipts=store_directory, key=key
        ).copies

    copies_by_image = [
        sign_copies(image, context.allocate_path(), RECIPIENTS)
        for image in context.progress.track("Signing", context.images, None)
    ]
    video = context.video or locate_sample_video()
    video_copies = {
        "of the source's size": sign_copies(video, context.allocate_path(), RECIPIENTS[:2])[0],
        "at CRF 16": sign_copies(video, context.allocate_path(".mp4"), RECIPIENTS[2:3])[0],
    }
    evaluator = TracingEvaluator(ReceiptStore(key, store_directory))
    yield _measure_image_tracing(context, evaluator, copies_by_image)
    yield _measure_video_tracing(context, evaluator, video, video_copies)
    seed_count = FULL_RANDOM_SEED_COUNT if context.is_full else QUICK_RANDOM_SEED_COUNT
    yield _measure_null_distribution(evaluator.scorers, seed_count)


def _measure_image_tracing(
    context: BenchmarkContext, evaluator: TracingEvaluator, copies_by_image: list[list[SignedCopy]]
) -> Table:
    rows = []
    for edit_name, distortions in context.progress.track("Tracing", IMAGE_EDITS.items(), len(IMAGE_EDITS)):
        outcomes = []
        for image_index, copies in enumerate(copies_by_image):
            suspect = treat(_read_copy_pixels(copies[0]), *distortions, seed=image_index)
            outcomes.append(evaluator.trace_suspect([(suspect, 0)], copies[:1]))
        rows.append(_summarize_outcomes(edit_name, outcomes))

    outcomes = []
    for copies in copies_by_image:
        colluding_copies = copies[:COLLUDER_COUNT]
        suspect = treat(_average_copies(colluding_copies), "jpeg_75")
        outcomes.append(evaluator.trace_suspect([(suspect, 0)], colluding_copies))
    rows.append(_summarize_outcomes("four copies averaged, JPEG 75", outcomes))

    min_psnr_db = min(copy.mark_psnr or 0 for copies in copies_by_image for copy in copies)
    return Table(
        "receipts-photos",
        "Edited photos, traced",
        f"{len(copies_by_image)} photos for {len(RECIPIENTS)} recipients, "
        f"at {min_psnr_db:.1f} dB or more. Scores.",
        rows,
    )


def _summarize_outcomes(edit_name: str, outcomes: list[TracingOutcome]) -> Row:
    scores = [outcome.min_score for outcome in outcomes]
    return {
        "edit": edit_name,
        "named": sum(outcome.is_traced for outcome in outcomes),
        "median": median(scores),
        "least": min(scores),
        "wrong": sum(outcome.false_match_count for outcome in outcomes),
    }


def _measure_video_tracing(
    context: BenchmarkContext, evaluator: TracingEvaluator, source: Input, copies: dict[str, SignedCopy]
) -> Table:
    rows = []
    for edit_name, edit in context.progress.track("Tracing the video", VIDEO_EDITS.items(), len(VIDEO_EDITS)):
        row: Row = {"edit": edit_name}
        for copy_name, copy in copies.items():
            outcome = evaluator.trace_suspect(_edit_video(copy, edit), [copy])
            row[f"score, {copy_name}"] = outcome.min_score
            row[f"named, {copy_name}"] = _describe_outcome(outcome)
        rows.append(row)

    copy_descriptions = []
    for copy_name, copy in copies.items():
        size_ratio = _open_copy(copy).get_size() / source.get_size()
        copy_descriptions.append(f"{copy_name}: {copy.mark_psnr:.1f} dB, {size_ratio:.2f} of its bytes")
    return Table(
        "receipts-video",
        "Edited excerpts, traced",
        f"{source.path.name}, {'; '.join(copy_descriptions)}. "
        "Two seconds, or four at CRF 40, through x264 veryfast.",
        rows,
    )


def _describe_outcome(outcome: TracingOutcome) -> str:
    if outcome.false_match_count:
        return "wrongly"
    return "yes" if outcome.is_traced else "no"


def _open_copy(copy: SignedCopy) -> Input:
    return Input.from_source(str(copy.output))


def _read_copy_pixels(copy: SignedCopy) -> Pixels:
    return read_srgb_pixels(_open_copy(copy), apply_profile=False)[..., :3]


def _average_copies(copies: list[SignedCopy]) -> Pixels:
    return np.mean([_read_copy_pixels(copy) for copy in copies], axis=0).round().astype(np.uint8)


def _edit_video(copy: SignedCopy, edit: VideoEdit) -> Iterator[tuple[Frame, float]]:
    """Return the frames of `copy` after `edit`, each with its time in seconds."""
    video = open_video(_open_copy(copy), NO_PROGRESS)
    frame_rate = video.frame_rate
    max_start_index = video.metadata.frame_count - round(edit.duration_seconds * frame_rate * edit.speed)
    start_index = max(0, min(round(EXCERPT_START_SECONDS * frame_rate), max_start_index))
    excerpt_length = round(edit.duration_seconds * frame_rate)
    frame_indices = {start_index + int(offset * edit.speed) for offset in range(excerpt_length)}

    width, height = video.metadata.size
    scaled_height = min(height, edit.max_height or height)
    scaled_size = (width * scaled_height // height, scaled_height)
    frames = []
    for frame in video.read_frames(lambda index: index in frame_indices):
        frames.append(treat(TaggedImage(frame).resize(scaled_size, "bicubic").color, *edit.distortions))

    # 4:2:0 chroma subsampling requires an even width and height.
    edited_width, edited_height = get_image_size(frames[0])
    encoded_video = encode_mp4_in_memory(
        (TimedFrame(frame, index, index + 1) for index, frame in enumerate(frames)),
        {"crf": str(edit.crf), "preset": "veryfast"},
        (edited_width // 2 * 2, edited_height // 2 * 2),
        PlaybackMetadata.from_constant_rate(1, round(frame_rate)),
    )
    timed_frames = open_video(encoded_video, NO_PROGRESS).read_timed_frames("planes")
    return ((timed_frame.frame, index / frame_rate) for index, timed_frame in enumerate(timed_frames))


def _measure_null_distribution(scorers: list[PatternScorer], seed_count: int) -> Table:
    """Score the patterns of random seeds, whose scores should have a standard normal distribution."""
    rng = random.Random(0)
    scores = np.array(
        [
            scorers[index % len(scorers)].compute_score(rng.randbytes(SEED_BYTES))
            for index in range(seed_count)
        ]
    )
    row: Row = {"seeds": seed_count, "mean": float(scores.mean()), "deviation": float(scores.std())}
    for threshold in (2, 3, 4):
        row[f"over {threshold}"] = int((scores > threshold).sum())
    row["most"] = float(scores.max())
    return Table(
        "receipts-chance",
        "Scores of patterns that are not there",
        f"On the {len(scorers)} suspects above. Of 100,000 normal draws, 2,275, 135 and 3 pass 2, 3 and 4.",
        [row],
    )
