"""`embed`: from a video and what it is to carry, to a model and its decoder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import cast

from threadpoolctl import threadpool_limits

from stegacli.api.embed_inputs import read_attachments, report_receipt, request_signature
from stegacli.api.fit import DEFAULT_MODEL_PATH, select_local_device
from stegacli.api.model_cover import check_source_video, open_cover_decoder, open_model_cover
from stegacli.calls import wrap_api_call
from stegacli.crypto.envelopes import RecipientKeys
from stegacli.crypto.keyring import Keyring
from stegacli.crypto.keys import Key, encode_passphrase
from stegacli.errors import InputError
from stegacli.files import container
from stegacli.files.inputs import Input, InputSource, PathLike, to_path_list
from stegacli.files.outputs import Output, OutputDestination
from stegacli.media.image.in_memory import ImageLike, normalize_image_list
from stegacli.media.image.secondary_content import report_secondary_content
from stegacli.nerv.fitting.job import open_training_job
from stegacli.nerv.fitting.time_budget import TimeBudget
from stegacli.pipeline.drivers.model import ModelDriver, create_decoder_output
from stegacli.pipeline.embedding import EmbedTask, WrittenCopy, open_transaction, plan_task, run_task
from stegacli.progress import NO_PROGRESS, Progress
from stegacli.schemes.attachments.image_names import find_named_images
from stegacli.schemes.attachments.media_compression import MediaCompressor
from stegacli.schemes.carriers import CarrierType, ModelCarrier
from stegacli.schemes.model.layout import MAX_TILE_COUNT
from stegacli.schemes.model.presets import select_preset
from stegacli.schemes.model.quality import EmbeddedPicture, find_quality_error, report_poor_images
from stegacli.schemes.model.session import ModelInputs, ModelSession
from stegacli.schemes.reports import FilesReport, HiddenImagesReport, SignatureReport
from stegacli.schemes.requests import DecoderFile, EmbedRequest
from stegacli.settings import Settings
from stegacli.training.devices import use_seed
from stegacli.training.precision import check_precision


@dataclass(frozen=True)
class EmbedResult:
    model: Path | None  # None for stdout
    decoder: Path | None  # None if there are neither images nor attachments
    video_psnr: float
    video_psnr_estimated: bool  # True if there was no source video to measure against
    clean_psnr: float
    hidden_psnr: float | None  # this and the next are of the new images
    worst_psnr: float | None
    unpaired_psnr: float | None  # of what a U-Net makes of the source's frames, or of the clean fit's
    parameters: int
    precision: str
    seconds: float
    pictures: list[EmbeddedPicture]
    kept_pictures: int  # from the model that was given
    signature: str | None  # this and the next include what was kept
    attachments: list[str]
    worst_patch_psnr: float | None  # as for a fit; None for an older model without its source


@wrap_api_call
def embed(
    video: InputSource,
    hide: ImageLike | Sequence[ImageLike] = (),
    output: OutputDestination = DEFAULT_MODEL_PATH,
    *,
    sign: str | None = None,
    receipts: PathLike | None = None,
    to: str | Sequence[str] = (),
    attach: PathLike | Sequence[PathLike] = (),
    precision: str | None = None,
    decoder: OutputDestination | None = None,
    source: InputSource | None = None,
    key: Key | None = None,
    passphrase: str | None = None,
    settings: Settings | None = None,
    discard: bool = False,
    force: bool = False,
    progress: Progress = NO_PROGRESS,
) -> EmbedResult:
    """Put images, a signature and files in a video, or in a fitted model, whose video `source` may name.

    A video among the images becomes an attachment. For an ordinary video as the output, see `video_embed`.
    A passphrase encrypts the decoder, and stands for the key if none is given.
    """
    settings = settings or Settings()
    time_budget = TimeBudget(settings.seconds)
    device = select_local_device(settings)
    cover_input = Input.from_source(video)
    has_content = bool(normalize_image_list(hide) or to_path_list(attach)) or sign is not None
    _check_arguments(cover_input, has_content, precision, source, settings, passphrase)
    keyring = Keyring(key, passphrase, RecipientKeys.parse(to))
    inputs = _read_inputs(hide, attach, precision, keyring, discard, progress)
    model_output = Output.for_model(output, force)
    cover = open_model_cover(cover_input, source, device, discard, progress)
    preset = select_preset(settings, cover.fitted_model)
    signature = request_signature(cover.carrier, sign, keyring, receipts, progress)
    cover_decoder = open_cover_decoder(cover.carrier, decoder, passphrase)
    decoder = _choose_decoder_destination(decoder, cover_decoder, cover_input, progress)
    if inputs.images or (inputs.has_files and not keyring.recipients):
        create_decoder_output(model_output, decoder, force)  # refuse a bad name before any frame is read
    if cover.fitted_model and cover.source_video:
        check_source_video(cover.fitted_model, cover.source_video, progress)

    training_job = open_training_job(
        cover.source_video, cover.model_video, model_output, preset, settings, device, time_budget, progress
    )
    with use_seed(settings.seed), threadpool_limits(1, "blas"), training_job as job:
        session = ModelSession.from_job(job, preset, inputs, cover.fitted_model, cover_decoder)
        request = EmbedRequest(
            CarrierType.MODEL, keyring, progress, discard, signature=signature, model=session
        )
        driver = ModelDriver(session, keyring, model_output, decoder, force)
        planned = plan_task(EmbedTask(cover.carrier, request, driver, [model_output]))
        with open_transaction() as transaction:
            (copy,) = run_task(planned, transaction)
            result = _build_result(copy, driver)
            _check_quality(copy, result, progress)
    report_receipt(signature, copy, progress)
    return result


def _check_arguments(
    cover: Input,
    has_content: bool,
    precision: str | None,
    source: InputSource | None,
    settings: Settings,
    passphrase: str | None,
) -> None:
    is_fitted = container.is_safetensors(cover)
    if not has_content and not (is_fitted and precision):
        raise InputError("there is nothing to embed", "Give --hide, --sign or --attach.")
    if not is_fitted and source is not None:
        raise InputError(
            f"{cover}: is not a model, and --source applies only to a model", "Leave out --source."
        )
    fit_options = {"size": settings.size, "segment": settings.segment, "cluster": settings.cluster}
    for name, value in fit_options.items():
        if is_fitted and value:
            raise InputError(
                f"{cover}: is already fitted, so --{name} does not apply", f"Leave out --{name}."
            )
    if precision is not None:
        check_precision(precision)
    if passphrase is not None:
        encode_passphrase(passphrase)  # an empty one is refused now, and not after the training


def _read_inputs(
    hide: ImageLike | Sequence[ImageLike],
    attach: PathLike | Sequence[PathLike],
    precision: str | None,
    keyring: Keyring,
    discard: bool,
    progress: Progress,
) -> ModelInputs:
    media = find_named_images(hide, progress, include_videos=True)
    if len(media) > MAX_TILE_COUNT:
        raise InputError(
            f"--hide has {len(media):,} images, over the limit of {MAX_TILE_COUNT:,}", "Hide fewer."
        )
    images = [item for item in media if not item.is_animated]
    videos = [item for item in media if item.is_animated]
    for image in images:
        report_secondary_content(image.source, progress)
    files = read_attachments(to_path_list(attach), keyring)
    inputs = ModelInputs(images, files, MediaCompressor(videos, files, discard, progress), precision)
    if keyring.recipients and not inputs.has_files:
        raise InputError(
            "there are no files to send to an address",
            "Give --attach. Hidden images are revealed with the decoder.",
        )
    return inputs


def _choose_decoder_destination(
    named: OutputDestination | None, cover_decoder: DecoderFile | None, cover: Input, progress: Progress
) -> OutputDestination | None:
    """--decoder names the new decoder, unless it names the cover's, which must not be replaced."""
    if cover_decoder and isinstance(named, str | os.PathLike) and cover_decoder.source.path == Path(named):
        progress.note(f"{named} is the decoder of {cover}. The new one goes beside the new model.")
        return None
    return named


def _build_result(copy: WrittenCopy, driver: ModelDriver) -> EmbedResult:
    session = driver.session
    saved_model = cast(ModelCarrier, copy.carrier).model
    image_reports = [report for report in copy.reports if isinstance(report, HiddenImagesReport)]
    images = [image.result for report in image_reports for image in report.images]
    psnrs_db = [image.psnr for image in images]
    signature = copy.find_report(SignatureReport)
    files = copy.find_report(FilesReport)
    return EmbedResult(
        model=driver.model_output.path,
        decoder=driver.decoder_output.path if driver.decoder_output else None,
        video_psnr=saved_model.psnr,
        video_psnr_estimated=session.job.frame_source is None,
        clean_psnr=session.model.psnr,
        hidden_psnr=fmean(psnrs_db) if psnrs_db else None,
        worst_psnr=min(psnrs_db, default=None),
        unpaired_psnr=session.image_embedding.unpaired_psnr_db if session.image_embedding else None,
        parameters=saved_model.parameter_count,
        precision=session.model.precision,
        seconds=session.job.time_budget.elapsed_seconds,
        pictures=images,
        kept_pictures=sum(report.kept_count for report in image_reports),
        signature=signature.text if signature else None,
        attachments=files.names if files else [],
        worst_patch_psnr=saved_model.patch_psnr,
    )


def _check_quality(copy: WrittenCopy, result: EmbedResult, progress: Progress) -> None:
    """A failure carries `result`, because those figures are what a researcher ran it for."""
    for report in copy.reports:
        if isinstance(report, HiddenImagesReport) and report.embedding:
            if error := find_quality_error(report.images, report.embedding):
                error.result = replace(result, model=None, decoder=None)
                raise error
            report_poor_images(result.pictures, progress)
