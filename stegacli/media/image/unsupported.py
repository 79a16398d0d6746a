"""Formats that are rejected explicitly, because a decoder would read only their preview, or nothing."""

import re

from stegacli.errors import InputError
from stegacli.files.inputs import Input
from stegacli.media.image.tiff import has_sensor_data

RAW_SUFFIXES = {
    ".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".gpr", ".iiq", ".kdc", ".mef",
    ".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f",
}  # fmt: skip
# Canon's three formats, then Fujifilm's, Olympus's, Panasonic's, Sigma's and Minolta's.
RAW_MAGIC = re.compile(
    rb"II\*\0....CR\x02|....ftypcrx |II....HEAPCCDR|FUJIFILMCCD-RAW|IIR[OS]|MMOR|IIU\0|FOVb|\0MRM", re.DOTALL
)
JPEG_XL_MAGICS = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n")
JPEG_MAGIC = b"\xff\xd8"


def reject_unsupported_format(source: Input) -> None:
    """Raise `InputError` if `source` is a camera raw file or a JPEG XL file."""
    if source.is_directory:
        return
    header = source.read_prefix(16)
    # Phones and converters sometimes keep the name of a raw file for the JPEG that they derive from it.
    has_raw_suffix = source.path.suffix.lower() in RAW_SUFFIXES and not header.startswith(JPEG_MAGIC)
    if has_raw_suffix or RAW_MAGIC.match(header) or has_sensor_data(source):
        raise InputError(
            f"{source}: is a camera raw file, which must be developed first",
            "Export it from your raw converter as a JPEG, PNG or TIFF.",
        )
    if header.startswith(JPEG_XL_MAGICS):
        raise InputError(f"{source}: is JPEG XL, which cannot be read", "Convert it to a PNG or JPEG first.")
