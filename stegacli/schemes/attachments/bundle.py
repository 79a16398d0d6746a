"""The bundle format, which serializes attached files and directories with their names."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path, PurePosixPath

from stegacli.coding.payload_format import MAX_PAYLOAD_BYTES, pack_payload, unpack_payload
from stegacli.crypto import envelopes
from stegacli.crypto.envelopes import RecipientKeys
from stegacli.crypto.keys import Key
from stegacli.errors import InputError
from stegacli.files.inputs import STDIO_PATH, Input, PathLike
from stegacli.files.paths import find_path_conflict, is_safe_relative_path
from stegacli.files.secret_files import identify_secret, reject_public_secret
from stegacli.media.image.directories import raise_directory_error

# File contents by relative path. A path that ends in / is an empty directory.
AttachmentFiles = dict[str, bytes]

MAX_FILE_COUNT = 20_000
# The maximum size of an index entry without its name: a decimal size and two separators.
INDEX_ENTRY_OVERHEAD_BYTES = 10
MAX_SIZE_FIELD_DIGITS = 9
# Files that are encrypted for recipients are replaced by a single file with this name.
ENVELOPE_FILE_NAME = "envelope"
ENVELOPE_INDEX_BYTES = 22


@dataclass(frozen=True)
class ExtractedAttachments:
    files: AttachmentFiles = field(repr=False)
    # None if only a decoder's secret opened the files.
    key: Key | None
    is_addressed: bool = field(default=False, kw_only=True)


def read_attachment_files(paths: Iterable[PathLike], is_public: bool) -> AttachmentFiles:
    """Read the files and directory trees at `paths`, including hidden files.

    A secret file, such as a key, is accepted only if `paths` names it directly and `is_public` is false.
    """
    files: list[tuple[str, bytes]] = []
    remaining_bytes = MAX_PAYLOAD_BYTES
    for path in paths:
        for name, source in _iterate_sources(path, is_public):
            if len(files) == MAX_FILE_COUNT:
                raise InputError(
                    f"{source}: exceeds the limit of {MAX_FILE_COUNT:,} attached files", "Attach an archive."
                )
            size_bytes = 0 if source.is_directory else source.get_size()
            remaining_bytes -= size_bytes + len(os.fsencode(name)) + INDEX_ENTRY_OVERHEAD_BYTES
            if remaining_bytes < 0:
                raise InputError(
                    f"{source}: makes the attachments exceed the limit of {MAX_PAYLOAD_BYTES >> 20} MB",
                    "Attach less.",
                )
            files.append((name, source.read_prefix(size_bytes) if size_bytes else b""))
    conflicting_name = find_path_conflict(name for name, _ in files)
    if conflicting_name:
        raise InputError(f"{conflicting_name}: two attachments have this name, ignoring case", "Rename one.")
    return dict(files)


def pack_files(files: AttachmentFiles) -> bytes:
    """Serialize and compress `files`.

    The index has the name and decimal size of each file, both NUL-terminated. One more NUL ends the index,
    and the contents of the files follow it.
    """
    index = b"".join(b"%s\0%d\0" % (os.fsencode(name), len(data)) for name, data in files.items())
    return pack_payload(b"".join([index, b"\0", *files.values()]))


def unpack_files(payload: bytes) -> AttachmentFiles:
    """Invert `pack_files`. The names and sizes are validated, because `payload` may be untrusted."""
    content = unpack_payload(payload)
    if not isinstance(content, bytes):
        raise _create_invalid_bundle_error("the payload is not binary")
    index, _, body = content.partition(b"\0\0")
    fields = index.split(b"\0", 2 * MAX_FILE_COUNT)
    name_fields = fields[::2]
    size_fields = fields[1::2]
    has_valid_sizes = all(size.isdigit() and len(size) <= MAX_SIZE_FIELD_DIGITS for size in size_fields)
    if len(name_fields) != len(size_fields) or not has_valid_sizes:
        raise _create_invalid_bundle_error("the file index is malformed")

    offsets = list(accumulate(map(int, size_fields), initial=0))
    if offsets[-1] != len(body):
        raise _create_invalid_bundle_error(f"the files have {len(body):,} bytes; expected {offsets[-1]:,}")
    names = [os.fsdecode(name) for name in name_fields]
    if not all(is_safe_relative_path(name.removesuffix("/")) for name in names):
        raise _create_invalid_bundle_error("a file name is not a safe relative path")
    if find_path_conflict(names):
        raise _create_invalid_bundle_error("two file names conflict")
    return {name: body[start:end] for name, (start, end) in zip(names, pairwise(offsets), strict=True)}


def _create_invalid_bundle_error(cause: str) -> InputError:
    return InputError(f"the attachments were decrypted, but are not valid: {cause}", "Ask for them again.")


def encrypt_for_recipients(files: AttachmentFiles, recipients: RecipientKeys | None) -> AttachmentFiles:
    """Replace `files` with one envelope for `recipients`. Return `files` if either is empty."""
    if not recipients or not files:
        return files
    return {ENVELOPE_FILE_NAME: recipients.encrypt(pack_files(files))}


def get_envelope_overhead_bytes(recipients: RecipientKeys | None) -> int:
    """Return the maximum number of bytes that `encrypt_for_recipients` adds to the packed files."""
    if not recipients:
        return 0
    return recipients.overhead_bytes + ENVELOPE_INDEX_BYTES


def open_attachments(
    attachments: ExtractedAttachments | None, keys: Sequence[Key]
) -> ExtractedAttachments | None:
    """Return the files of `attachments` that are meant for the holder of `keys`, or None.

    An envelope for one of `keys` is decrypted, whichever key it was embedded with. Any other files count
    only if one of `keys` or a decoder opened them.
    """
    if attachments is None:
        return None
    files = attachments.files
    if files.keys() == {ENVELOPE_FILE_NAME} and envelopes.is_envelope(files[ENVELOPE_FILE_NAME]):
        decrypted = envelopes.decrypt_envelope(files[ENVELOPE_FILE_NAME], keys)
        if decrypted:
            payload, recipient_key = decrypted
            return ExtractedAttachments(unpack_files(payload), recipient_key, is_addressed=True)
        if attachments.key is not None and attachments.key.is_public:
            # The envelope is addressed to someone else.
            return None
    if attachments.key is None or attachments.key in keys:
        return attachments
    return None


def _iterate_sources(input_path: PathLike, is_public: bool) -> Iterator[tuple[str, Input]]:
    """Yield the attachment name and source of the file at `input_path`, or of everything below it."""
    path = Path(input_path)
    is_stdin = os.fspath(input_path) == STDIO_PATH
    if not is_stdin and path.is_dir():
        yield from _walk_directory(path)
        return
    # A regular file bypasses `Input.from_source`, because an attachment may be empty.
    is_regular_file = not is_stdin and path.is_file()
    source = Input(path) if is_regular_file else Input.from_source(input_path, is_secret=True)
    if is_public:
        reject_public_secret(source)
    yield source.path.name, source


def _walk_directory(root: Path) -> Iterator[tuple[str, Input]]:
    """Yield the attachment name and source of each file and empty directory in `root`, in sorted order."""
    # Unlike Path.resolve, os.path.abspath keeps the name of a symbolic link.
    root_name = Path(os.path.abspath(root)).name or "root"  # noqa: PTH100
    for directory, subdirectory_names, file_names in os.walk(root, onerror=raise_directory_error):
        subdirectory_names.sort()
        name_prefix = PurePosixPath(root_name, Path(directory).relative_to(root).as_posix())
        if not subdirectory_names and not file_names:
            yield f"{name_prefix}/", Input(Path(directory))
        for entry_name in sorted(file_names) + subdirectory_names:
            path = Path(directory, entry_name)
            # A symbolic link could attach a private file from outside `root`.
            if path.is_symlink() or not (path.is_file() or path.is_dir()):
                raise InputError(f"{path}: is a link or a special file", "Move it out, or attach an archive.")
            if path.is_file():
                _reject_secret_file(path)
                yield f"{name_prefix}/{path.name}", Input(path)


def _reject_secret_file(path: Path) -> None:
    secret_type = identify_secret(Input(path))
    if secret_type:
        raise InputError(
            f"{path}: is {secret_type}, and would go to whoever reads the attachments",
            "Move it out of the directory. To send it on purpose, give it to --attach by name.",
        )
