"""The commands sign and receipts."""

from typing import TYPE_CHECKING, Annotated

import typer

import stegacli
from stegacli.cli import keys, options
from stegacli.cli.formatting import format_count, format_date, format_duration, format_table
from stegacli.cli.parsing import CommandRegistry, make_flag, make_option, make_output_option

if TYPE_CHECKING:
    from stegacli import ReceiptEntry, SignResult

commands = CommandRegistry()


@commands.command("sign")
def sign_files(
    secret: keys.PrivateSecret,
    reporter: options.Reporter,
    works: Annotated[list[str], typer.Argument(help="Images, videos or directories of both; - for stdin.")],
    text: Annotated[
        str,
        typer.Option("--text", help="Such as a name and a year. A video also holds up to 32 bytes itself."),
    ],
    recipients: list[str] | None = make_option(
        "--for", "A recipient, who gets a directory of their own. Repeatable.", "NAME"
    ),
    output: str | None = make_output_option(
        "A directory, a file, or - for stdout. The default is NAME.signed.*, or signed/ with --for.", "PATH"
    ),
    receipt_directory: str | None = options.RECEIPTS,
    keep_private: bool = options.KEEP_PRIVATE,
    include_unmarked: bool = make_flag(
        "--include-unmarked",
        "Also deliver, unchanged, the files that cannot be marked. Never keys or receipts.",
    ),
    discard: bool = make_flag("--discard", "Sign over an earlier mark, or what is left of a damaged video."),
    force: bool = options.FORCE,
) -> None:
    """Mark photos and videos as yours, with another pattern for each recipient, and keep the receipts."""
    recipients = recipients or []
    result = stegacli.sign(
        works,
        text,
        output,
        recipients=recipients,
        receipts=receipt_directory,
        key=secret.resolve_key(confirm=True),
        keep_private=keep_private,
        include_unmarked=include_unmarked,
        discard=discard,
        force=force,
        progress=reporter,
    )
    reporter.report_result(result, _summarize_signing(result, len(recipients)))


def _summarize_signing(result: "SignResult", recipient_count: int) -> str:
    signed_copy_count = sum(1 for copy in result.copies if copy.receipt)
    subject = format_count(signed_copy_count // max(1, recipient_count), "file")
    if recipient_count:
        subject += f" for {format_count(recipient_count, 'recipient')}"
    return (
        f"Signed {subject} in {format_duration(result.seconds)}, and read the marks back from "
        f"{result.output or 'the copies'}. Before any lossy encoding, they are at {result.mark_psnr:.1f} dB."
    )


@commands.command("receipts")
def manage_receipts(
    secret: keys.PrivateSecret,
    reporter: options.Reporter,
    ids: list[str] | None = typer.Argument(None, help="Only these receipts."),
    recipient: str | None = make_option("--for", "Only this recipient's.", "NAME"),
    reference_name: str | None = make_option(
        "--work", "Only those of one work: its name, or the id of any of its receipts.", "NAME"
    ),
    export_path: str | None = make_option(
        "--export", "Write them to one .receipt file, for someone else to check with.", "FILE"
    ),
    remove: bool = make_flag("--remove", "Stop tracing their copies. --restore undoes this."),
    list_removed: bool = make_flag("--removed", "List removed receipts."),
    restore: bool = make_flag("--restore", "Undo their removal."),
    purge: bool = make_flag(
        "--purge", "Delete removed receipts permanently. Their copies can then never be traced."
    ),
    receipt_directory: str | None = options.RECEIPTS,
    force: bool = options.FORCE,
) -> None:
    """List your receipts, or export, remove or restore some."""
    from stegacli.api.receipts import DamagedStoreError
    from stegacli.schemes.fingerprint.catalogue import EXPORT_WARNING

    # The readable receipts of a damaged store are listed before its error is raised.
    deferred_error = None
    try:
        entries = stegacli.list_receipts(
            ids or (),
            recipient=recipient,
            work=reference_name,
            export=export_path,
            remove=remove,
            removed=list_removed,
            restore=restore,
            purge=purge,
            receipts=receipt_directory,
            key=secret.resolve_key(),
            force=force,
            progress=reporter,
        )
    except DamagedStoreError as error:
        if not error.result:
            raise
        entries = error.result
        deferred_error = error

    if reporter.as_json:
        for entry in entries:
            reporter.report_result(entry)
    else:
        reporter.report_result(None, *_format_receipt_table(entries))

    receipt_count_text = format_count(len(entries), "receipt")
    if export_path:
        reporter.note(f"Wrote {export_path}. {EXPORT_WARNING}")
    if remove:
        reporter.note(f"Removed {receipt_count_text}. To undo that, give --restore in place of --remove.")
    if restore:
        reporter.note(f"Restored {receipt_count_text}.")
    if purge:
        reporter.note(f"Deleted {receipt_count_text} permanently.")
    if deferred_error:
        raise deferred_error


def _format_receipt_table(entries: list["ReceiptEntry"]) -> list[str]:
    from stegacli.api.receipts import DISPLAYED_ID_LENGTH

    rows = [("id", "date", "work", "for", "text")]
    for entry in entries:
        short_id = entry.id[:DISPLAYED_ID_LENGTH]
        reference_label = f"{entry.work} (not committed)" if entry.committed is False else entry.work
        rows.append((short_id, format_date(entry.date), reference_label, entry.recipient or "-", entry.text))
    return format_table(rows)
