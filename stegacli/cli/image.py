"""The commands image-embed and image-reveal."""

import shlex
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

import stegacli
from stegacli.cli import keys, options
from stegacli.cli.formatting import escape_unprintable, format_count
from stegacli.cli.parsing import CommandRegistry, make_flag, make_option, make_output_option
from stegacli.cli.terminal import TerminalReporter
from stegacli.errors import InputError, NothingFoundError, StegaError, format_name_list
from stegacli.files.inputs import STDIO_PATH, Input
from stegacli.files.outputs import Output
from stegacli.files.suffixes import KEY_SUFFIX, TEXT_SUFFIXES, check_suffix
from stegacli.files.transaction import write_outputs

if TYPE_CHECKING:
    from stegacli import Key, Revealed
    from stegacli.coding.payload_format import Payload

PAYLOAD_PANEL = "Payload (give one; - reads it from stdin)"
FOVEATION_PANEL = "Where the change goes"
MODEL_OPTION = make_option("--model", "A learned model from train image-model.", "FILE")

# Returns one payload, or raises the error that its images caused.
DeferredExtraction = Callable[[], "Revealed"]

commands = CommandRegistry()


@commands.command("image-embed")
def embed_in_images(
    secret: keys.AnySecret,
    reporter: options.Reporter,
    covers: Annotated[list[str], typer.Argument(help="Images, or directories of them; - for stdin.")],
    bits: str | None = make_option("--bits", "Any number of 0 and 1.", panel=PAYLOAD_PANEL),
    text: str | None = make_option("--text", "Any text.", panel=PAYLOAD_PANEL),
    payload_path: str | None = make_option("--file", "The bytes of a file.", panel=PAYLOAD_PANEL),
    output: str | None = make_output_option(
        "An image, a directory, or - for stdout. The default is NAME.stego.*, in the cover's format.", "PATH"
    ),
    output_format: str | None = make_option(
        "--format", "png, jpg, webp, avif, heic, tif or bmp, where -o does not say."
    ),
    survive: str | None = make_option(
        "--survive",
        "jpeg (the default): recompression and resizing. crop: crops and screenshots too; "
        "up to 32 bytes. none: exact copies; most capacity, hardest to detect.",
    ),
    margin_db: float | None = make_option(
        "--margin",
        "dB to spare beyond chains of edits: 1 by default. With 0 it is fainter, and survives one edit.",
        "DB",
    ),
    addresses: list[str] | None = options.ADDRESSES,
    spread: bool = make_flag("--spread", "Share the payload among the covers, in place of repeating it."),
    gaze_texts: list[str] | None = make_option(
        "--gaze",
        "Where people look, from 0,0 (top left) to 1,1. Repeatable. Default: the centre.",
        "X,Y",
        panel=FOVEATION_PANEL,
    ),
    foveation: float | None = make_option(
        "--foveation",
        "How much to spare the gaze: 1 by default, but 0 with --survive none.",
        panel=FOVEATION_PANEL,
    ),
    autoencoder: str | None = options.AUTOENCODER,
    model_path: str | None = MODEL_OPTION,
    keep_private: bool = options.KEEP_PRIVATE,
    sheet_path: str | None = make_option("--sheet", "Draw cover, stego and difference.", "PNG"),
    discard: bool = make_flag("--discard", "Erase a payload that a cover carries already."),
    device: str | None = options.DEVICE,
    force: bool = options.FORCE,
) -> None:
    """Hide bits, text or a file in photos."""
    payload = _read_payload(bits, text, payload_path)
    gaze_points = [_parse_gaze_point(gaze_text) for gaze_text in gaze_texts or []]
    result = stegacli.image_embed(
        covers,
        payload,
        output,
        key=secret.resolve_key(confirm=True),
        survive=survive,
        to=addresses or (),
        spread=spread,
        margin=margin_db,
        gaze=gaze_points,
        foveation=foveation,
        autoencoder=autoencoder,
        model=model_path,
        suffix=output_format,
        keep_private=keep_private,
        sheet=sheet_path,
        device=device,
        discard=discard,
        force=force,
        progress=reporter,
    )
    payload_label = format_count(result.bits, "bit")
    if spread:
        payload_label = f"a share of {payload_label}"
    lines = [
        f"Hid {payload_label} in {image.output or 'the image'} at {image.psnr:.1f} dB, and read them back."
        for image in result.images
    ]
    if result.survive in ("none", "model"):
        lines.append("Send it as a file: any recompression or resizing erases the payload.")
    reporter.report_result(result, *lines)


def _read_payload(bits: str | None, text: str | None, payload_path: str | None) -> "Payload":
    """Return the payload of --bits, --text or --file, exactly one of which must be set."""
    values = [value for value in (bits, text, payload_path) if value is not None]
    if len(values) != 1:
        raise InputError(
            f"{len(values)} payload options are given; expected exactly one payload",
            "Give one of --bits, --text and --file.",
        )
    (value,) = values
    if payload_path is not None:
        return _read_payload_file(value)
    if value == STDIO_PATH:
        value = _read_payload_file(STDIO_PATH).decode(errors="surrogateescape")
    return value if bits is None else stegacli.Bits(value)


def _read_payload_file(path: str) -> bytes:
    from stegacli.coding.payload_format import MAX_PAYLOAD_BYTES

    source = Input.from_source(path, is_secret=True)
    if source.is_directory:
        raise InputError(
            f"{source}: is a directory; --file expects a file",
            f"Pack it first: tar cz {shlex.quote(str(source))} | stegacli ... --file -",
        )
    if source.get_size() > MAX_PAYLOAD_BYTES:
        raise InputError(f"{source}: is over the limit of {MAX_PAYLOAD_BYTES >> 20} MB", "Split it.")
    return source.read_prefix(MAX_PAYLOAD_BYTES)


def _parse_gaze_point(text: str) -> tuple[float, float]:
    try:
        x, y = map(float, text.split(","))
    except ValueError:
        raise InputError(
            f"--gaze {text} is not X,Y", "Give two fractions from 0 to 1, such as 0.3,0.4."
        ) from None
    return x, y


@commands.command("image-reveal")
def reveal_from_images(
    secret: keys.AnySecret,
    reporter: options.Reporter,
    images: Annotated[list[str], typer.Argument(help="Marked images, or directories of them; - for stdin.")],
    payload_output: str = make_output_option("Or - for stdout.", "FILE", default=STDIO_PATH),
    model_path: str | None = MODEL_OPTION,
    force: bool = options.FORCE,
) -> None:
    """Print what was hidden in photos: bits, text or bytes. Shares of one payload are joined."""
    from stegacli.api.image_reveal import describe_untrusted_payload
    from stegacli.coding.payload_format import format_payload_as_json

    image_paths = _expand_directories(images, reporter)
    output = Output.from_destination(payload_output, force, is_text=True)
    key = secret.resolve_key()
    extractions: dict[str, DeferredExtraction]
    if model_path is None:
        extractions = _plan_extractions(image_paths, key, reporter)
    else:
        extractions = {
            path: partial(stegacli.image_reveal, path, key=key, model=model_path) for path in image_paths
        }

    # A directory with one image is still printed as a list, unless -o names a file for its payload.
    is_single_file = image_paths == images[:1]
    is_single_payload = is_single_file or (
        len(extractions) == 1 and (len(image_paths) > 1 or bool(output.path))
    )
    if output.path and not is_single_payload:
        raise InputError(
            f"{payload_output}: -o names one file, but there are several payloads",
            "Read one image at a time, or use --json.",
        )

    def reveal_payload(path: str) -> None:
        try:
            revealed = extractions[path]()
        except NothingFoundError as error:
            reporter.report_result(None, file=path, kind=None, payload=None, reason=str(error))
            raise
        prefix = "" if is_single_payload else f"{path}: "
        if not revealed.sealed:
            reporter.note(f"{prefix}These are raw bits: they are neither private nor checked.")
        elif revealed.public and not secret.is_public:
            reporter.note(prefix + describe_untrusted_payload(revealed))
        if is_single_payload and (output.path or not reporter.as_json):
            _write_payload(revealed.payload, output)

        kind, payload_text = format_payload_as_json(revealed.payload)
        lines = []
        if not is_single_payload:
            lines.append(prefix + ("a file, which -o writes" if kind == "file" else payload_text))
        fields = {"file": path, "kind": kind, **vars(revealed), "payload": payload_text}
        reporter.report_result(None, *lines, **fields)

    reporter.process_inputs(list(extractions), reveal_payload)


def _expand_directories(paths: list[str], reporter: TerminalReporter) -> list[str]:
    """Return `paths`, with each directory replaced by the images in it."""
    from stegacli.media.image.directories import list_image_paths

    image_paths: list[str] = []
    for path in paths:
        if Path(path).is_dir():
            image_paths += map(str, list_image_paths(Path(path), reporter))
        else:
            image_paths.append(path)
    return image_paths


def _plan_extractions(
    image_paths: list[str], key: "Key | None", reporter: TerminalReporter
) -> dict[str, DeferredExtraction]:
    """Return an extraction for each image, by path.

    The shares of a spread payload have one extraction, under the path of the first. If there are shares,
    unreadable images get a note instead of an extraction, so that they do not affect the exit code.
    """
    from stegacli.api.image_reveal import extract_payload, group_shares, join_payload
    from stegacli.crypto.keyring import Keyring

    tracked_paths: Iterable[str] = image_paths
    if len(image_paths) > 1:
        tracked_paths = reporter.track("Reading", image_paths, len(image_paths))
    keyring = Keyring(key)
    messages = {}
    errors: dict[str, StegaError] = {}
    for path in tracked_paths:
        try:
            messages[path] = extract_payload(Input.from_source(path), keyring)
        except StegaError as error:
            errors[path] = error.with_traceback(None)  # A traceback would keep the decoded image in memory.
    if errors and any(message.share for message in messages.values()):
        reporter.note(f"Nothing was read from {format_name_list(list(errors))}.")
        errors.clear()

    extractions: dict[str, DeferredExtraction] = {
        path: partial(_raise_error, error) for path, error in errors.items()
    }
    message_paths = list(messages)
    for message_indices in group_shares(list(messages.values())):
        group_paths = [message_paths[index] for index in message_indices]
        source_label = group_paths[0]
        if len(group_paths) > 1:
            source_label += f" and {len(group_paths) - 1:,} more"
        extractions[group_paths[0]] = partial(
            join_payload, [messages[path] for path in group_paths], source_label
        )
    return {path: extractions[path] for path in image_paths if path in extractions}


def _raise_error(error: StegaError) -> NoReturn:
    raise error


def _write_payload(payload: "Payload", output: Output) -> None:
    """Write `payload` to `output`. A terminal gets text with its control characters escaped, never bytes."""
    from stegacli.coding.payload_format import format_payload_as_file

    if not isinstance(payload, bytes):
        check_suffix(str(output), "text", {*TEXT_SUFFIXES, KEY_SUFFIX}, "Use the suffix .txt.")
    if output.path or not sys.stdout.isatty():
        write_outputs({output: format_payload_as_file(payload)})
    elif isinstance(payload, bytes):
        raise InputError(
            f"the payload is a file of {format_count(len(payload), 'byte')}", "Use -o, or redirect it."
        )
    else:
        text = str(payload).removesuffix("\n").replace("\r\n", "\n")
        for line in text.split("\n"):
            print("\t".join(map(escape_unprintable, line.split("\t"))))
