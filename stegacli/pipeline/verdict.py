"""Whether a carrier is verified: a pure function of what was detected and what was asked."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from stegacli.errors import InputError, NothingFoundError, StegaError, format_name_list
from stegacli.pipeline.comparison import Comparison
from stegacli.pipeline.findings import Finding, list_findings
from stegacli.pipeline.search_summary import SearchSummary, explain_absence, find_files_failure
from stegacli.schemes.detections import (
    Detection,
    ReceiptDetection,
    Status,
    UntracedDetection,
    get_files,
    select_detections,
)
from stegacli.schemes.fingerprint.traces import Trace
from stegacli.schemes.model.decoder import MIN_MATCH_PSNR_DB
from stegacli.schemes.model.extracted_images import merge_extracted_images


@dataclass(frozen=True)
class VerifyRequest:
    search: SearchSummary
    comparison: Comparison = field(default_factory=Comparison)
    requires_trace: bool = False  # --receipt or --signer: nothing else verifies the carrier
    required_signer: str | None = None
    exports_receipt: bool = False


@dataclass(frozen=True)
class Verdict:
    error: StegaError | None  # why the carrier is not verified
    findings: list[Finding]
    traces: list[Trace]
    missing_names: list[str]  # of the decoder's images
    unsearched: StegaError | None  # why some or all receipts were not searched
    names_unsearched: bool = False  # `error` includes that reason


def decide_verdict(detections: Sequence[Detection], request: VerifyRequest) -> Verdict:
    """A carrier is verified if something trusted was found, and nothing that should be there is missing."""
    findings = list_findings(detections, request.search)
    traces = [detection.trace for detection in select_detections(detections, ReceiptDetection)]
    missing_names = _list_missing_images(detections, request.search)
    unsearched = _find_receipt_error(detections, Status.NOT_SEARCHED)
    concerns_images = bool(request.comparison.images or request.comparison.expected_names or missing_names)

    error: StegaError | None
    if concerns_images:
        error = _check_images(detections, request, missing_names)
    elif findings or traces:
        error = None
    else:
        error = _check_traces(detections, traces, request) or explain_absence(detections, request.search)
    if isinstance(error, InputError):
        return Verdict(error, findings, traces, missing_names, unsearched)
    error = error or _check_files(detections, request.search)
    if request.requires_trace:
        error = _check_traces(detections, traces, request) or error
    if not traces:
        error = error or _check_trust(findings, request.search)

    # "Nothing found" must not be said of receipts that were not searched.
    if error and unsearched and not traces and not concerns_images:
        error = NothingFoundError(f"{error}; {unsearched}", f"{error.hint} {unsearched.hint}")
        return Verdict(error, findings, traces, missing_names, unsearched, names_unsearched=True)
    if request.exports_receipt and not traces and not error:
        error = NothingFoundError(
            f"{request.search.source}: holds no receipt's pattern", "There is no receipt to export."
        )
    return Verdict(error, findings, traces, missing_names, unsearched)


def _is_decoder_unrelated(detections: Sequence[Detection], search: SearchSummary) -> bool:
    """A decoder that only lies beside the carrier, and is another model's, is no evidence against it."""
    decoder = search.decoder
    if decoder is None or decoder.is_named or merge_extracted_images(detections).frame_positions:
        return False
    return bool(decoder.image_names) or not decoder.matches_size


def _list_missing_images(detections: Sequence[Detection], search: SearchSummary) -> list[str]:
    if search.decoder is None or _is_decoder_unrelated(detections, search):
        return []
    images = merge_extracted_images(detections).images
    return [name for index, name in enumerate(search.decoder.image_names) if index not in images]


def _check_images(
    detections: Sequence[Detection], request: VerifyRequest, missing_names: list[str]
) -> StegaError | None:
    """Return an error unless every hidden image was extracted, and every original is among them."""
    search = request.search
    comparison = request.comparison
    has_hidden_images = search.decoder is not None and bool(search.decoder.image_names)
    if get_files(detections) and not has_hidden_images:
        return NothingFoundError(
            f"{search.source}: carries files, but not exactly {format_name_list(comparison.expected_names)}",
            "Hidden images may have been compressed to fit. stegacli reveal writes what it carries.",
        )
    if not comparison.images:
        return explain_absence(detections, search)
    mismatched = [image for image in comparison.images if image.matches is False]
    degraded_names = [
        image.name for image in mismatched if image.shrunk and (image.psnr or 0) < MIN_MATCH_PSNR_DB
    ]
    names_by_reason = {
        "missing": missing_names,
        "unlike the original": [image.name for image in mismatched if image.name not in degraded_names],
        f"smaller than the original, and under {MIN_MATCH_PSNR_DB} dB at its size": degraded_names,
        "never hidden in it": comparison.unknown_names,
    }
    reasons = [f"{reason}: {format_name_list(names)}" for reason, names in names_by_reason.items() if names]
    if not reasons:
        return None
    if missing_names:
        hint = "The model holds every hidden image."
    elif degraded_names:
        hint = "A hidden image that was shrunk to fit has a higher PSNR in a longer or larger video."
    else:
        hint = "Give --against the exact images that were hidden, under the same names."
    return NothingFoundError(
        f"{search.source}: is paired with the decoder, but not verified: {'; '.join(reasons)}", hint
    )


def _check_files(detections: Sequence[Detection], search: SearchSummary) -> StegaError | None:
    failure = find_files_failure(detections)
    if failure is None or (failure.status is Status.ABSENT and _is_decoder_unrelated(detections, search)):
        return None
    return failure.error


def _check_traces(
    detections: Sequence[Detection], traces: list[Trace], request: VerifyRequest
) -> StegaError | None:
    """Return why the receipts do not verify the carrier, if there is a specific reason."""
    source = request.search.source
    for trace in traces:
        if request.required_signer not in (None, trace.signer):
            return NothingFoundError(
                f"{source}: its receipt is signed by {trace.signer}, and not by the address in --signer",
                "Anyone can make a receipt in any name. Check the address with its owner.",
            )
    if any(trace.confirmed for trace in traces):
        return None
    if traces:
        return NothingFoundError(
            f"{source}: matches a receipt whose signer is unconfirmed, and anyone could have made it",
            "Get the owner's address from the owner, and give it to --signer.",
        )
    if error := _find_receipt_error(detections, Status.ABSENT):
        return error
    if request.requires_trace:
        return NothingFoundError(
            f"{source}: shows no work of these receipts", "Check that they belong together."
        )
    return None


def _check_trust(findings: list[Finding], search: SearchSummary) -> StegaError | None:
    """A key that the user named must open something. Without one, any of the user's secrets is enough."""
    trusted = [finding for finding in findings if finding.trusted]
    # A passphrase that has opened the decoder has served its purpose.
    is_decoder_passphrase = (
        search.decoder is not None and search.decoder.is_encrypted and not search.has_key_argument
    )
    if (
        search.named_key
        and not is_decoder_passphrase
        and all(finding.secret == "decoder" for finding in trusted)
    ):
        return NothingFoundError(
            f"{search.source}: carries nothing for {search.named_key.origin}, "
            "and anyone could have written the rest",
            "To check it against its decoder alone, name no key or passphrase.",
        )
    if trusted:
        return None
    is_addressed = any(finding.secret == "address" for finding in findings)
    return NothingFoundError(
        f"{search.source}: carries only what anyone could have written",
        "stegacli reveal reads it." if is_addressed else "Add --public to accept that.",
    )


def _find_receipt_error(detections: Sequence[Detection], status: Status) -> StegaError | None:
    return next(
        (detection.error for detection in select_detections(detections, UntracedDetection, status)), None
    )
