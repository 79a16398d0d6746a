"""`image_embed`: hiding a payload in one image, or in many."""

import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import cast

from stegacli.calls import wrap_api_call
from stegacli.coding.payload_format import PAYLOAD_HEADER_BYTES, Payload, count_payload_bits, pack_payload
from stegacli.crypto.envelopes import MULTIPLE_RECIPIENTS_WARNING, RecipientKeys
from stegacli.crypto.keyring import Keyring
from stegacli.crypto.keys import Key
from stegacli.errors import InputError
from stegacli.files.inputs import Input, InputSource, get_source_name
from stegacli.files.outputs import Output, OutputDestination
from stegacli.files.paths import find_path_conflict
from stegacli.files.secret_files import reject_public_secret
from stegacli.media.image.contact_sheet import (
    COVER_PANEL_HEIGHT,
    MAX_SHEET_ROWS,
    SheetPanel,
    create_cover_row,
    create_sheet_output,
    render_contact_sheet,
)
from stegacli.media.image.image_io import read_image_metadata
from stegacli.media.image.in_memory import ImageLike
from stegacli.media.image.tagged_image import check_output_format
from stegacli.metrics import psnr
from stegacli.perceptual.viewing import ViewingConditions
from stegacli.pipeline.allocation import (
    EXACT_LEVEL,
    allocate_shares,
    describe_detection_risk,
    measure_capacity,
)
from stegacli.pipeline.drivers.image import ImageDriver
from stegacli.pipeline.embedding import (
    EmbedTask,
    PlannedTask,
    check_cover,
    open_transaction,
    plan_task,
    run_task,
)
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.carriers import CarrierType, ImageCarrier
from stegacli.schemes.image.destinations import StegoTarget, plan_stego_targets
from stegacli.schemes.image.learned import framing
from stegacli.schemes.image.learned.scheme import LEARNED_LEVEL
from stegacli.schemes.image.robust_scheme import RobustScheme
from stegacli.schemes.registry import get_level_scheme
from stegacli.schemes.requests import DEFAULT_MARGIN_DB, EmbedRequest, ImageOptions

DEFAULT_LEVEL = "jpeg"
MAX_MARGIN_DB = 12


@dataclass(frozen=True)
class MarkedImage:
    cover: Path
    output: Path | None  # None for a stream
    psnr: float


@dataclass(frozen=True)
class ImageEmbedResult:
    psnr: float
    bits: int
    survive: str
    sealed: bool
    seconds: float
    images: list[MarkedImage]


@wrap_api_call
def image_embed(
    covers: ImageLike | Sequence[ImageLike],
    payload: Payload,
    output: OutputDestination | None = None,
    *,
    key: Key | None = None,
    survive: str | None = None,
    to: str | Sequence[str] = (),
    spread: bool = False,
    margin: float | None = None,
    gaze: Sequence[tuple[float, float]] = (),
    foveation: float | None = None,
    autoencoder: str | None = None,
    model: InputSource | None = None,
    suffix: str | None = None,
    keep_private: bool = False,
    sheet: OutputDestination | None = None,
    device: str | None = None,
    discard: bool = False,
    force: bool = False,
    progress: Progress = NO_PROGRESS,
) -> ImageEmbedResult:
    """Mark each cover. `output` is a file or a directory; by default, NAME.stego.* beside each cover.

    The level is `jpeg` unless `survive` names another, or `model` names a file from `train_image_model`.
    With addresses in `to`, only their keys read it. With `spread`, each cover gets a share of the payload.
    A cover that carries a payload already is refused, unless `discard` lets that be erased.
    """
    start_time = time.monotonic()
    keyring = Keyring(key, recipients=RecipientKeys.parse(to))
    _reject_public_secret(payload, keyring)
    options = _create_options(
        survive, margin, gaze, foveation, autoencoder, device, has_model=model is not None
    )
    if model is None:
        level = _select_level(survive or DEFAULT_LEVEL)
    else:
        level = LEARNED_LEVEL
        has_level_options = bool(survive or to or spread) or options.viewing != ViewingConditions()
        options = _load_learned_model(model, payload, key, options, has_level_options)
    request = EmbedRequest(
        CarrierType.IMAGE, keyring, progress, discard, level, pack_payload(payload), image_options=options
    )
    targets = plan_stego_targets(covers, output, suffix, level, force, progress)
    sheet_output = None if sheet is None else create_sheet_output(sheet, force)
    _check_outputs(targets, sheet_output, level)

    planned_tasks = _plan_batch([_create_task(target, request, keep_private) for target in targets], spread)
    images = _write_batch(planned_tasks, sheet_output, progress)

    return ImageEmbedResult(
        psnr=fmean(image.psnr for image in images),
        bits=count_payload_bits(payload),
        survive=level,
        sealed=options.learned_model is None or options.learned_model.is_authenticated,
        seconds=time.monotonic() - start_time,
        images=images,
    )


def _reject_public_secret(payload: Payload, keyring: Keyring) -> None:
    is_public = keyring.named_key is not None and keyring.named_key.is_public and not keyring.recipients
    if is_public and isinstance(payload, bytes | str):
        data = payload if isinstance(payload, bytes) else payload.encode(errors="replace")
        reject_public_secret(Input(Path("the payload"), data))


def _create_options(
    level: str | None,
    margin_db: float | None,
    gazes: Sequence[tuple[float, float]],
    foveation: float | None,
    autoencoder: str | None,
    device: str | None,
    has_model: bool,
) -> ImageOptions:
    if foveation is None:
        # At the exact level, evading a detector matters more than sparing a gaze that nobody named.
        foveation = 0.0 if level == EXACT_LEVEL and not gazes else 1.0
    viewing = ViewingConditions(tuple(gazes) or ViewingConditions.gazes, foveation)
    if device is not None:
        from stegacli.training.devices import select_device

        select_device(device)
    if margin_db is None:
        margin_db = DEFAULT_MARGIN_DB
    elif has_model or level not in (None, DEFAULT_LEVEL):
        raise InputError("--margin applies only to --survive jpeg, without --model", "Leave out --margin.")
    elif not 0 <= margin_db <= MAX_MARGIN_DB:
        raise InputError(
            f"--margin is {margin_db:g} dB; expected 0 to {MAX_MARGIN_DB}", f"Give 0 to {MAX_MARGIN_DB}."
        )
    return ImageOptions(viewing, margin_db, autoencoder, device)


def _select_level(level: str) -> str:
    if isinstance(get_level_scheme(CarrierType.IMAGE, level), RobustScheme):
        threading.Thread(
            target=import_module, args=["torch"]
        ).start()  # it loads while the covers are checked
    return level


def _load_learned_model(
    model: InputSource, payload: Payload, key: Key | None, options: ImageOptions, has_level_options: bool
) -> ImageOptions:
    if has_level_options:
        raise InputError(
            f"{get_source_name(model, 'the model')}: is a learned model, whose robustness and foveation "
            "are fixed by training",
            "Leave out --survive, --gaze and --foveation. It has no capacity for --to or --spread.",
        )
    from stegacli.schemes.image.learned.inference import LoadedImageModel

    loaded = LoadedImageModel(Input.from_source(model), options.device, options.autoencoder)
    framing.check_payload(payload, loaded.bit_count, loaded.source)
    if not loaded.is_authenticated and key not in (None, Key.public()):
        raise InputError(
            f"{loaded.source}: carries {loaded.bit_count} bits, too few for encryption, "
            "so a key would have no effect",
            "Leave out --model, or train one with 144 --bits or more.",
        )
    _ = loaded.autoencoder  # loading it can fail, and must do so before any cover is read
    return replace(options, learned_model=loaded)


def _check_outputs(targets: Sequence[StegoTarget], sheet_output: Output | None, level: str) -> None:
    for target in targets:
        metadata = read_image_metadata(target.cover)
        if metadata.is_animated:
            raise InputError(f"{target.cover}: is animated", "Use one frame of it, or treat it as a video.")
        check_output_format(metadata.size, target.format, level == EXACT_LEVEL, str(target.output))
    outputs = [target.output for target in targets]
    if sheet_output:
        outputs.append(sheet_output)
    if find_path_conflict(
        str(output.path.resolve() if output.path else id(output.file)) for output in outputs
    ):
        raise InputError(
            "two outputs have the same name", "Rename a cover or the sheet, or mark one at a time."
        )


def _create_task(target: StegoTarget, request: EmbedRequest, keep_private: bool) -> EmbedTask:
    suffixes = ".png or .webp" if request.level == EXACT_LEVEL else ".png, .webp or .avif"
    driver = ImageDriver(target.format, keep_private, request.progress, target.output, f"Use {suffixes}.")
    return EmbedTask(
        driver.open_cover(target.cover), replace(request, image_format=target.format), driver, [target.output]
    )


def _plan_batch(tasks: Sequence[EmbedTask], spread: bool) -> list[PlannedTask]:
    """Check every cover before any is marked, and every capacity before the slow search for marks."""
    request = tasks[0].request
    progress = request.progress
    assert request.packed is not None
    messages = [request.packed] * len(tasks)
    warnings = []
    if learned_model := request.image_options.learned_model:
        for task in _track_covers("Checking", tasks):
            check_cover(task)
        if not learned_model.is_authenticated:
            warnings.append(
                f"{learned_model.source} has too few bits for encryption: "
                f"its bits are {framing.RAW_BITS_CAVEAT}."
            )
    else:
        required_bytes = None if spread else len(request.packed) - PAYLOAD_HEADER_BYTES
        capacities = [measure_capacity(task, required_bytes) for task in _track_covers("Checking", tasks)]
        if spread:
            messages = allocate_shares(request.packed, capacities)
        if risk := describe_detection_risk(messages, capacities):
            warnings.append(risk)
    if request.keyring.has_public_envelope and request.level != EXACT_LEVEL:
        warnings.append(MULTIPLE_RECIPIENTS_WARNING)
    planned_tasks = [
        plan_task(replace(task, request=replace(task.request, packed=message)))
        for task, message in zip(_track_covers("Looking for earlier marks", tasks), messages, strict=True)
    ]
    for warning in warnings:
        progress.note(warning)
    return planned_tasks


def _track_covers(stage: str, tasks: Sequence[EmbedTask]) -> Iterator[EmbedTask]:
    """Yield `tasks` with progress. In a batch, only the current cover stays decoded."""
    for task in tasks[0].request.progress.track(stage, tasks, len(tasks)):
        yield task
        if len(tasks) > 1:
            task.cover.release_memory()


def _write_batch(
    planned_tasks: Sequence[PlannedTask], sheet_output: Output | None, progress: Progress
) -> list[MarkedImage]:
    images = []
    sheet_rows: list[list[SheetPanel]] = []
    with open_transaction() as transaction:
        for planned in progress.track("Marking", planned_tasks, len(planned_tasks)):
            task = planned.task
            (copy,) = run_task(planned, transaction)
            cover_image = cast(ImageCarrier, task.cover).image
            copy_image = cast(ImageCarrier, copy.carrier).image
            cover_path = task.cover.source.path
            images.append(
                MarkedImage(cover_path, task.outputs[0].path, psnr(copy_image.color, cover_image.color))
            )
            if sheet_output and len(sheet_rows) < MAX_SHEET_ROWS:
                gazes = task.request.image_options.viewing.gazes
                sheet_rows.append(create_cover_row(cover_path.name, cover_image, copy_image, gazes))
            task.cover.release_memory()
        if sheet_output:
            transaction.add_bytes(sheet_output, render_contact_sheet(sheet_rows, COVER_PANEL_HEIGHT))
    return images
