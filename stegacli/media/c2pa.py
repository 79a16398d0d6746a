"""Detection of Content Credentials (C2PA).

A C2PA manifest signs the exact bytes of a file, so a marked copy cannot preserve it.
"""

import re

from stegacli.files.inputs import Input

MANIFEST_DESCRIPTION = "its C2PA manifest, which would be invalid for a changed file"
# Every container stores the manifest before or after the media data, so only the two ends are searched.
SEARCH_WINDOW_BYTES = 2 << 20
# A JUMBF box with the C2PA type.
MANIFEST_PATTERN = re.compile(rb"jum[bd].{0,32}c2pa", re.DOTALL)
# The UUID of the box that contains a manifest in MP4 and HEIF.
BOX_UUID = bytes.fromhex("d8fec3d61b0e483c92975828877ec481")


def has_c2pa_manifest(source: Input) -> bool:
    with source.open() as file:
        data = file.read(SEARCH_WINDOW_BYTES)
        file.seek(max(file.tell(), source.get_size() - SEARCH_WINDOW_BYTES))
        data += file.read()
    return BOX_UUID in data or bool(MANIFEST_PATTERN.search(data))
