"""Authorship and rights metadata in XMP, IPTC and PNG text. A marked copy preserves no other such tags."""

import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from PIL import Image, IptcImagePlugin

from stegacli.media.image.chunks import APP13, MAX_SEGMENT_BYTES, encode_jpeg_segment
from stegacli.media.tag_text import decode_tag_bytes

NAMESPACES = {
    "x": "adobe:ns:meta/",
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "xmpRights": "http://ns.adobe.com/xap/1.0/rights/",
    "plus": "http://ns.useplus.org/ldf/xmp/1.0/",
    "cc": "http://creativecommons.org/ns#",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
}
for _prefix, _uri in NAMESPACES.items():
    ElementTree.register_namespace(_prefix, _uri)


def _expand_name(prefixed_name: str) -> str:
    """Convert "prefix:name" to ElementTree's "{uri}name"."""
    prefix, local_name = prefixed_name.split(":")
    return f"{{{NAMESPACES[prefix]}}}{local_name}"


class CreditField(NamedTuple):
    """The array type of an XMP property, and its equivalents in IPTC and PNG."""

    array_type: str  # Alt, Seq or Bag; empty for a simple value
    iptc_dataset: int
    png_keyword: str  # empty if PNG has no equivalent


CREDIT_FIELDS = {
    _expand_name("dc:rights"): CreditField("Alt", 116, "Copyright"),
    _expand_name("dc:creator"): CreditField("Seq", 80, "Author"),
    _expand_name("dc:title"): CreditField("Alt", 5, "Title"),
    _expand_name("dc:description"): CreditField("Alt", 120, "Description"),
    _expand_name("dc:subject"): CreditField("Bag", 25, ""),
    _expand_name("photoshop:Credit"): CreditField("", 110, ""),
    _expand_name("photoshop:Source"): CreditField("", 115, ""),
    _expand_name("photoshop:Headline"): CreditField("", 105, ""),
}
XMP_ONLY_PROPERTY_PREFIXES = (
    "xmpRights:",
    "cc:",
    "plus:Copyright",
    "plus:Licensor",
    "plus:ImageCreator",
    "plus:DataMining",
    "Iptc4xmpCore:CreatorContactInfo",
    "Iptc4xmpExt:DigitalSourceType",
)
PRESERVED_PROPERTY_PREFIXES = (*CREDIT_FIELDS, *map(_expand_name, XMP_ONLY_PROPERTY_PREFIXES))
# The margin leaves space in the segment for the container directory of a gain map.
MAX_JPEG_XMP_BYTES = MAX_SEGMENT_BYTES - 1500

IPTC_TAG_MARKER = 0x1C
IPTC_APPLICATION_RECORD = 2
IPTC_VERSION_DATASET = 0
IPTC_MAX_VALUE_BYTES = (1 << 15) - 1  # A longer value would need an extended length field.
IPTC_UTF8_DECLARATION = b"\x1c\x01\x5a\x00\x03\x1b%G"
IPTC_VERSION_DECLARATION = b"\x1c\x02\x00\x00\x02\x00\x04"
PHOTOSHOP_IPTC_RESOURCE_HEADER = b"Photoshop 3.0\x008BIM\4\4\0\0"


@dataclass(frozen=True)
class ImageCredits:
    """The credits of an image.

    `xmp_properties` contains all of them, because every output format supports XMP.
    The other fields duplicate some of them for programs that read only IPTC or PNG text.
    """

    xmp_properties: tuple[Element, ...] = ()
    iptc_datasets: tuple[tuple[int, str], ...] = ()  # dataset number and value
    png_texts: tuple[tuple[str, str], ...] = ()  # keyword and text

    def encode_xmp(self, extra_descriptions: str = "") -> bytes:
        """Return an XMP packet, or b"" if it would be empty. `extra_descriptions` is rdf:Description XML."""
        if not self.xmp_properties and not extra_descriptions:
            return b""
        root = Element(_expand_name("x:xmpmeta"))
        rdf = SubElement(root, _expand_name("rdf:RDF"))
        description = SubElement(rdf, _expand_name("rdf:Description"), {_expand_name("rdf:about"): ""})
        description.extend(self.xmp_properties)
        xml = ElementTree.tostring(root, "unicode").replace("</rdf:RDF>", f"{extra_descriptions}</rdf:RDF>")
        return f'<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>{xml}<?xpacket end="w"?>'.encode()

    def encode_iptc_segment(self) -> bytes:
        """Return a JPEG APP13 segment, or b"" if there are no datasets or they do not fit in one."""
        datasets = b""
        for dataset_number, text in self.iptc_datasets:
            value = text.encode()
            if len(value) <= IPTC_MAX_VALUE_BYTES:
                header = struct.pack(
                    ">BBBH", IPTC_TAG_MARKER, IPTC_APPLICATION_RECORD, dataset_number, len(value)
                )
                datasets += header + value
            if len(datasets) >= MAX_JPEG_XMP_BYTES:
                return b""
        if not datasets:
            return b""
        resource = IPTC_UTF8_DECLARATION + IPTC_VERSION_DECLARATION + datasets
        padding = bytes(len(resource) % 2)
        content = PHOTOSHOP_IPTC_RESOURCE_HEADER + len(resource).to_bytes(4) + resource + padding
        return encode_jpeg_segment(APP13, content)


def extract_credits(image: Image.Image, max_xmp_bytes: int) -> tuple[ImageCredits, list[str]]:
    """Return the credits of a loaded `image`, and descriptions of the omitted tags."""
    omitted_content = []
    all_properties: dict[str, Element] = {}
    if xmp_packet := image.info.get("xmp"):
        try:
            all_properties = _parse_xmp_properties(xmp_packet)
        except (ElementTree.ParseError, ValueError, LookupError, TypeError, AttributeError):
            omitted_content.append("its XMP, which cannot be read")
    properties = {
        name: element
        for name, element in all_properties.items()
        if name.startswith(PRESERVED_PROPERTY_PREFIXES)
    }

    remaining_datasets = _read_iptc_datasets(image)
    remaining_texts = dict(getattr(image, "text", {}))
    iptc_datasets = []
    png_texts = []
    for name, field in CREDIT_FIELDS.items():
        values = remaining_datasets.pop(field.iptc_dataset, [])
        iptc_datasets += [(field.iptc_dataset, value) for value in values]
        if field.png_keyword in remaining_texts:
            text = str(remaining_texts.pop(field.png_keyword))
            png_texts.append((field.png_keyword, text))
            values = values or [text]
        if values and name not in properties:
            properties[name] = _create_xmp_property(name, field.array_type, values)

    if (
        all_properties.keys() - properties
        or remaining_datasets.keys() - {IPTC_VERSION_DATASET}
        or remaining_texts.keys() - {"XML:com.adobe.xmp", "Software"}
        or image.info.get("comment")
    ):
        omitted_content.append("comments and tags other than credits")
    omitted_content += _remove_largest_properties(properties, max_xmp_bytes)
    return ImageCredits(tuple(properties.values()), tuple(iptc_datasets), tuple(png_texts)), omitted_content


def _remove_largest_properties(properties: dict[str, Element], max_xmp_bytes: int) -> list[str]:
    """Remove entries from `properties` until their XMP fits in `max_xmp_bytes`, and describe each one."""
    descriptions = []
    while len(ImageCredits(tuple(properties.values())).encode_xmp()) > max_xmp_bytes:
        largest_name = max(properties, key=lambda name: len(ElementTree.tostring(properties[name])))
        del properties[largest_name]
        _, _, local_name = largest_name.partition("}")
        descriptions.append(f"the tag {local_name}, which is too large for a JPEG")
    return descriptions


def _parse_xmp_properties(xmp_packet: bytes) -> dict[str, Element]:
    """Return the properties in `xmp_packet` by expanded name."""
    properties: dict[str, Element] = {}
    root = ElementTree.fromstring(xmp_packet.strip(b"\0 \r\n"))
    for rdf in root.iter(_expand_name("rdf:RDF")):
        for description in rdf:
            for name, value in description.items():  # A simple property may be written as an attribute.
                properties[name] = _create_xmp_property(name, "", [value])
            for element in description:
                properties[element.tag] = element
    properties.pop(_expand_name("rdf:about"), None)
    return properties


def _create_xmp_property(name: str, array_type: str, values: list[str]) -> Element:
    element = Element(name)
    values = [_strip_control_characters(value) for value in values]
    if not array_type:
        element.text = values[0]
        return element
    attributes = {}
    if array_type == "Alt":  # An Alt array has one item per language.
        attributes = {"xml:lang": "x-default"}
        values = values[:1]
    array = SubElement(element, _expand_name(f"rdf:{array_type}"))
    for value in values:
        item = SubElement(array, _expand_name("rdf:li"), attributes)
        item.text = value
    return element


def _strip_control_characters(text: str) -> str:
    return "".join(character for character in text if character >= " " or character in "\t\n")


def _read_iptc_datasets(image: Any) -> dict[int, list[str]]:
    """Return the values in the IPTC application record by dataset number, ignoring unreadable data."""
    datasets = {}
    with suppress(Exception):
        iptc_info = IptcImagePlugin.getiptcinfo(image) or {}
        for (record_number, dataset_number), content in iptc_info.items():
            if record_number == IPTC_APPLICATION_RECORD and content:
                values = content if isinstance(content, list) else [content]
                datasets[dataset_number] = [decode_tag_bytes(value) for value in values if value]
    return datasets
