"""The commands that accept any kind of carrier: reveal, verify and info."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

import stegacli
from stegacli.cli import keys, options
from stegacli.cli.formatting import format_count, format_date, format_table, format_timestamp
from stegacli.cli.parsing import CommandRegistry, make_option, make_output_option
from stegacli.errors import InputError, NothingFoundError, format_name_list

if TYPE_CHECKING:
    from stegacli import Finding, Info, RevealResult, Trace, VerifyResult

SIGNATURE_DISCLAIMER = (
    "This shows that a holder of the key marked these frames. It does not show who made the video first, "
    "or that nothing was edited since."
)

commands = CommandRegistry()


@commands.command("reveal")
def reveal_contents(
    secret: keys.AnySecret,
    reporter: options.Reporter,
    carrier: Annotated[
        str, typer.Argument(help="A model, video, image or directory of frames; - for stdin.")
    ],
    output: str = make_output_option(
        "Or - for stdout: one file, or a tar of several.", "DIRECTORY", default="revealed"
    ),
    frame_range: slice | None = options.FRAME_RANGE,
    decoder_path: str | None = options.DECODER,
    device: str | None = options.DEVICE,
    force: bool = options.FORCE,
) -> None:
    """Get hidden pictures (as PNG), attachments or a photo's payload back, each under its own name."""
    result = stegacli.reveal(
        carrier,
        output,
        decoder=decoder_path,
        key=secret.load_explicit_key(),
        passphrase=secret.read_passphrase(),
        frames=frame_range,
        device=device,
        force=force,
        progress=reporter,
    )
    if result.missing:
        reporter.note(f"Missing, as frames are absent, left out or damaged: {', '.join(result.missing)}")
    reporter.report_result(result, _summarize_revealed(result))
    if result.fault:
        raise NothingFoundError(result.fault, "Copy or download the model again.")


def _summarize_revealed(result: "RevealResult") -> str:
    phrases = []
    total_image_text = format_count(len(result.pictures) + len(result.missing), "image")
    if result.missing:
        phrases.append(f"{len(result.pictures):,} of {total_image_text}")
    elif result.pictures:
        phrases.append(total_image_text)
    if result.attachments:
        phrases.append(format_count(len(result.attachments), "attachment"))
    if result.payload:
        phrases.append(f"the payload, as {result.payload},")
    return f"Revealed {' and '.join(phrases)} to {result.folder or 'stdout'}."


@commands.command("verify")
def verify_carriers(
    secret: keys.AnySecret,
    reporter: options.Reporter,
    carriers: Annotated[
        list[str], typer.Argument(help="Models, videos, images or directories; - for stdin.")
    ],
    decoder_path: str | None = options.DECODER,
    original_paths: list[str] | None = make_option(
        "--against", "The original images, to give PSNR and SSIM.", "PATH"
    ),
    sheet_path: str | None = make_option(
        "--sheet", "Draw what was found: a work and its suspect, or frames and hidden images.", "PNG"
    ),
    receipt_directory: str | None = options.RECEIPTS,
    receipt_path: str | None = make_option(
        "--receipt", "Check against this exported receipt. It needs no key.", "FILE"
    ),
    signer: str | None = make_option("--signer", "The address that must have signed the receipt.", "ADDRESS"),
    export_path: str | None = make_option(
        "--export-receipt", "Write the receipts that were found, for someone else.", "FILE"
    ),
    source_path: str | None = make_option("--source", "The original video, for the sheet.", "VIDEO"),
    device: str | None = options.DEVICE,
    force: bool = options.FORCE,
) -> None:
    """Check what a model, video or photo carries: whose copy it is, a signature, pictures or files."""
    from stegacli.api.verify import list_carriers
    from stegacli.media.image.contact_sheet import ContactSheet

    key = secret.load_explicit_key()
    passphrase = secret.read_passphrase()
    if original_paths:
        # A shell expands `--against *.png` to one option value and further positional arguments.
        original_paths = original_paths + carriers[1:]
        carriers = carriers[:1]
    elif not (decoder_path or sheet_path or export_path):
        carriers = [
            carrier for path in carriers for carrier in list_carriers(path, key, passphrase, reporter)
        ]
    has_several_carriers = len(carriers) > 1
    if export_path and has_several_carriers:
        raise InputError(
            f"{export_path}: --export-receipt names one file, but there are {len(carriers)} inputs",
            "Export one at a time.",
        )
    shared_sheet = ContactSheet(sheet_path, force) if sheet_path and has_several_carriers else None

    def verify_carrier(carrier: str) -> None:
        result = stegacli.verify(
            carrier,
            decoder=decoder_path,
            passphrase=passphrase,
            key=key,
            against=original_paths or (),
            source=source_path,
            sheet=shared_sheet or sheet_path,
            receipts=receipt_directory,
            receipt=receipt_path,
            signer=signer,
            export_receipt=export_path,
            device=device,
            force=force,
            progress=reporter,
        )
        lines = _describe_verification(result)
        if has_several_carriers:
            status = "verified" if result.verified else "not verified"
            lines.insert(0, f"{carrier}: {status}")
        reporter.report_result(result, *lines, file=carrier)
        if not result.verified:
            raise NothingFoundError(result.reason, result.hint)

    with shared_sheet or nullcontext():
        reporter.process_inputs(carriers, verify_carrier)


def _describe_verification(result: "VerifyResult") -> list[str]:
    lines = []
    if result.hidden_psnr is not None:
        lines += _format_quality_table(result)
    for trace in result.traces:
        lines += _describe_trace(trace)
    for finding in result.findings:
        lines += _describe_finding(finding, result.verified)
        warning = "" if finding.trusted else "; anyone could have written it"
        lines.append(f"Opened by {finding.origin}{warning}.")
    if result.spans and not result.traces:
        lines.append(SIGNATURE_DISCLAIMER)
    return lines


def _format_quality_table(result: "VerifyResult") -> list[str]:
    rows = [("image", "PSNR", "SSIM")]
    for image in result.pictures:
        if image.psnr is not None:
            label = f"{image.name} (shrunk)" if image.shrunk else image.name
            rows.append((label, f"{image.psnr:.2f} dB", f"{image.ssim:.4f}"))
    rows.append(("mean", f"{result.hidden_psnr:.2f} dB", ""))
    return format_table(rows)


def _format_interval(start_seconds: float, end_seconds: float) -> str:
    return f"{format_timestamp(start_seconds)} to {format_timestamp(end_seconds)}"


def _describe_trace(trace: "Trace") -> list[str]:
    copy_label = f"the copy for {trace.recipient}" if trace.recipient else "the signed copy"
    if trace.confirmed:
        lines = [f"Traced to {copy_label} of {trace.work}, with a score of {trace.score:.1f}."]
    else:
        lines = [
            f"It has the pattern of an unconfirmed receipt, with a score of {trace.score:.1f}. "
            f"That receipt claims that it is {copy_label} of {trace.work}."
        ]
    intervals = []
    for span in trace.spans:
        interval = _format_interval(span.start, span.end)
        if span.work_start is not None:
            interval += f" (from {format_timestamp(span.work_start)} in the work)"
        intervals.append(interval)
    if intervals:
        lines.append(f"At {format_name_list(intervals)}.")
    lines.append(f"Its receipt, dated {format_date(trace.date)}, says: {trace.text}")
    lines.append(f"Its signer is {trace.signer}")
    return lines


def _describe_finding(finding: "Finding", is_verified: bool) -> list[str]:
    from stegacli.pipeline import findings

    match finding:
        case findings.SignatureFinding(text=text, spans=spans):
            intervals = [_format_interval(span.start, span.end) for span in spans]
            return [f"Signed: {text}", f"From {format_name_list(intervals)}."]
        case findings.PicturesFinding(names=names):
            subject = "Verified: it" if is_verified and finding.trusted else "It"
            return [f"{subject} carries {format_count(len(names), 'hidden image')}."]
        case findings.AttachmentsFinding(names=names):
            return [f"It carries {format_count(len(names), 'attachment')}, whole."]
    assert isinstance(finding, findings.PayloadFinding)
    if finding.form == "file":
        return ["Payload: a file, which reveal writes"]
    if finding.form == "part":
        return [f"Payload: part {finding.payload}, which image-reveal joins"]
    return [f"Payload: {finding.payload}"]


@commands.command("info")
def show_info(
    reporter: options.Reporter,
    file: Annotated[str, typer.Argument(help="A video, model, decoder or image; - for stdin.")],
) -> None:
    """Say what a file is, and how much it can carry."""
    info = stegacli.info(file, progress=reporter)
    rows = _describe_properties(info) + _describe_capacities(info)
    rows += [("hidden image", name) for name in info.pictures or []]
    reporter.report_result(info, *format_table(rows))


def _describe_properties(info: "Info") -> list[tuple[str, str]]:
    """Return a label and a formatted value for each property that applies to the file."""
    properties = [
        ("kind", info.kind, "{}"),
        ("format", info.format, "{}"),
        ("format version", info.version, "{}"),
        ("size", info.width, f"{info.width}×{info.height}"),
        ("frames", info.frames, "{:,}"),
        ("segments", info.segments, "{:,}"),
        ("length", info.seconds, "{:.2f} s"),
        ("audio", info.audio, "yes" if info.audio else "no"),
        ("lossless", info.lossless, "yes" if info.lossless else "no"),
        ("parameters", info.parameters, "{:,}"),
        ("precision", info.precision, "{}"),
        ("default --size", info.default_parameters, "{:,}"),
        ("detail layer", info.detail_depth, "{} values a block"),
        ("video PSNR", info.video_psnr, "{:.2f} dB"),
    ]
    return [(label, template.format(value)) for label, value, template in properties if value is not None]


def _describe_capacities(info: "Info") -> list[tuple[str, str]]:
    rows = []
    if info.room_pixels is not None:
        rows.append(("capacity", f"up to {info.room_pixels / 1e6:.2f} megapixels of hidden images"))
    for precision, byte_count in (info.attachment_bytes or {}).items():
        rows.append((f"--attach, {precision}", f"{byte_count:,} bytes"))
    for level, bit_count in (info.capacity_bits or {}).items():
        label = "carries" if level == "model" else f"--survive {level}"
        rows.append((label, _format_bit_count(bit_count)))
    if info.discreet_bits is not None:
        rows.append(("none, secure capacity", _format_bit_count(info.discreet_bits)))
    return rows


def _format_bit_count(bit_count: int) -> str:
    return f"{bit_count:,} bits ({bit_count // 8:,} bytes)"
