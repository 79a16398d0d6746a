"""Decoding of metadata tags whose format specifies no text encoding."""


def decode_tag_bytes(tag: bytes) -> str:
    """Decode `tag` as UTF-8, falling back to Latin-1, which older programs wrote."""
    try:
        return tag.decode()
    except UnicodeDecodeError:
        return tag.decode("latin-1")


def decode_escaped_tag(tag: str) -> str:
    """Decode a `tag` from PyAV, which represents invalid UTF-8 bytes as surrogate escapes."""
    return decode_tag_bytes(tag.encode(errors="surrogateescape"))
