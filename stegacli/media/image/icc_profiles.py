"""ICC profile synthesis for images that declare a color space by PNG chunks, EXIF or ITU-T H.273 codes."""

import struct

import numpy as np
from PIL import Image, ImageCms

from stegacli.media.image.exif import is_adobe_rgb

Chromaticities = tuple[float, ...]  # x and y of white, red, green and blue

SRGB_CHROMATICITIES = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
# By ITU-T H.273 code. The other primaries are indistinguishable from sRGB, or are not used for images.
WIDE_GAMUT_CHROMATICITIES = {
    9: (0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),  # BT.2020
    12: (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # Display P3
}
ADOBE_RGB_CHROMATICITIES = (0.3127, 0.329, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
ADOBE_RGB_GAMMA = 256 / 563
SRGB_GAMMA = 1 / 2.2
HDR_TRANSFER_CODES = (16, 18)  # PQ and HLG
D50_WHITE_XYZ = (0.9642, 1, 0.8249)
BRADFORD_MATRIX = ((0.8951, 0.2664, -0.1614), (-0.7502, 1.7135, 0.0367), (0.0389, -0.0685, 1.0296))

ICC_COLOR_SPACE_FIELD = slice(16, 20)
ICC_TAG_COUNT_OFFSET = 128
ICC_TAG_TABLE_OFFSET = 132
ICC_TAG_ENTRY = struct.Struct(">4sII")  # signature, offset and size
ICC_FIXED_POINT_SCALE = 65536  # of s15Fixed16Number


def read_color_codes(image: Image.Image, file_header: bytes) -> tuple[int, int]:
    """Return the ITU-T H.273 codes of the primaries and the transfer function, or zeros.

    Pillow exposes them only for HEIC. For AVIF and PNG they are parsed from `file_header`.
    """
    if nclx_profile := image.info.get("nclx_profile"):
        return nclx_profile["color_primaries"], nclx_profile["transfer_characteristics"]
    if image.format == "AVIF":
        signature = b"colrnclx"
        field_format = ">HH"
    elif image.format == "PNG":
        signature = b"\0\0\0\4cICP"
        field_format = "BB"
    else:
        return 0, 0
    _, _, fields = file_header.partition(signature)
    return struct.unpack_from(field_format, fields.ljust(4, b"\0"))


def resolve_icc_profile(
    image: Image.Image, exif: Image.Exif, primaries: int, is_grayscale: bool
) -> bytes | None:
    """Return the embedded ICC profile of `image`, or a synthesized one, or None for sRGB."""
    embedded_profile = image.info.get("icc_profile")
    if embedded_profile and isinstance(embedded_profile, bytes):
        return embedded_profile
    gamma = image.info.get("gamma")
    chromaticities = image.info.get("chromaticity", SRGB_CHROMATICITIES)
    if primaries or "srgb" in image.info:
        gamma = None
        chromaticities = WIDE_GAMUT_CHROMATICITIES.get(primaries, SRGB_CHROMATICITIES)
    elif gamma is None and not is_grayscale and is_adobe_rgb(exif):
        return _create_icc_profile(ADOBE_RGB_CHROMATICITIES, ADOBE_RGB_GAMMA, is_grayscale)
    if not _is_custom_gamma(gamma):
        gamma = None
    if is_grayscale or not _is_custom_gamut(chromaticities):
        chromaticities = SRGB_CHROMATICITIES
    if gamma is None and chromaticities == SRGB_CHROMATICITIES:
        return None
    return _create_icc_profile(chromaticities, gamma, is_grayscale)


def _is_custom_gamma(gamma: float | None) -> bool:
    """Return whether `gamma` is plausible and differs from that of sRGB."""
    return gamma is not None and 0.1 < gamma < 10 and abs(gamma - SRGB_GAMMA) > 0.01


def _is_custom_gamut(chromaticities: Chromaticities) -> bool:
    """Return whether `chromaticities` are valid and differ from those of sRGB."""
    if len(chromaticities) != len(SRGB_CHROMATICITIES) or min(chromaticities[1::2]) <= 0:
        return False
    return not np.allclose(chromaticities, SRGB_CHROMATICITIES, atol=0.005)


def _create_icc_profile(chromaticities: Chromaticities, gamma: float | None, is_grayscale: bool) -> bytes:
    """Create a profile by overwriting the values in an sRGB profile, the only RGB one that Pillow creates."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    tag_count = int.from_bytes(profile[ICC_TAG_COUNT_OFFSET:ICC_TAG_TABLE_OFFSET])
    tag_table = profile[ICC_TAG_TABLE_OFFSET : ICC_TAG_TABLE_OFFSET + ICC_TAG_ENTRY.size * tag_count]
    tag_offsets = {tag: offset for tag, offset, _ in ICC_TAG_ENTRY.iter_unpack(tag_table)}

    def write_values(tag: bytes, field_offset: int, values: list[float]) -> None:
        fixed_point_values = [round(ICC_FIXED_POINT_SCALE * value) for value in values]
        struct.pack_into(f">{len(values)}i", profile, tag_offsets[tag] + field_offset, *fixed_point_values)

    colorants = _compute_rgb_to_d50_xyz(chromaticities).T.clip(-8, 8)
    for tag, colorant in zip((b"rXYZ", b"gXYZ", b"bXYZ"), colorants, strict=True):
        write_values(tag, 8, colorant.tolist())
    write_values(b"chrm", 12, list(np.clip(chromaticities[2:], 0, 1)))
    if gamma:
        write_values(b"rTRC", 12, [1 / gamma, 1, 0, 0, 0])  # The three channels share this curve.
    if is_grayscale:
        profile[ICC_COLOR_SPACE_FIELD] = b"GRAY"
        profile = profile.replace(b"rTRC", b"kTRC")
    # The two descriptions have the same length, so the tag offsets remain valid.
    return bytes(profile).replace("sRGB built-in".encode("utf-16-be"), "From the file".encode("utf-16-be"))


def _compute_rgb_to_d50_xyz(chromaticities: Chromaticities) -> np.ndarray:
    """Return the 3 × 3 matrix from linear RGB to XYZ, with Bradford adaptation to the D50 white point."""
    x = np.array(chromaticities[::2])
    y = np.array(chromaticities[1::2])
    white_xyz, *primaries_xyz = np.stack([x / y, np.ones(4), (1 - x - y) / y], 1)
    primary_matrix = np.transpose(primaries_xyz)
    rgb_to_xyz = primary_matrix * np.linalg.solve(primary_matrix, white_xyz)
    bradford = np.array(BRADFORD_MATRIX)
    cone_gains = bradford @ D50_WHITE_XYZ / (bradford @ white_xyz)
    return np.linalg.solve(bradford, np.diag(cone_gains) @ bradford @ rgb_to_xyz)
