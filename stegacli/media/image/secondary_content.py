"""Detection of content other than pixels and tags in an image file.

No marked copy preserves such content, so it is reported to the user.
"""

import re

from PIL import Image, TiffImagePlugin

from stegacli.files.inputs import Input
from stegacli.media import c2pa
from stegacli.media.image import tiff
from stegacli.media.image.image_io import open_image
from stegacli.progress import Progress

MOTION_PHOTO_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF")
# These occur in the XMP of Google's two formats and in Samsung's trailer.
MOTION_PHOTO_MARKERS = (b"MotionPhoto", b"MicroVideo")
# The start of a complete MP4 file that is appended to the image.
APPENDED_VIDEO_PATTERN = re.compile(rb"ftyp(mp4[12]|iso[m2-6]|qt  |avc1)")


def list_secondary_content(source: Input, image: Image.Image) -> list[str]:
    """Return a description of each kind of secondary content in `source`, which is open as `image`."""
    descriptions = []
    if image.info.get("aux") or image.info.get("depth_images") or '"Depth"' in str(image.info.get("xmp")):
        descriptions.append("its gain map, depth map or mattes")
    if isinstance(image, TiffImagePlugin.TiffImageFile) and tiff.has_unspecified_samples(image):
        descriptions.append("its extra channels, such as a saved selection")
    if image.format in MOTION_PHOTO_FORMATS and _has_video(source.read_prefix(source.get_size())):
        descriptions.append("its video")
    if c2pa.has_c2pa_manifest(source):
        descriptions.append(c2pa.MANIFEST_DESCRIPTION)
    return descriptions


def report_secondary_content(source: Input, progress: Progress) -> None:
    """Report the content that is lost when only the pixels of `source` are embedded."""
    with open_image(source) as image:
        if source.page_index is not None:
            return
        if descriptions := list_secondary_content(source, image):
            progress.note(
                f"Left out of {source}: {'; '.join(descriptions)}. --attach carries the whole file."
            )


def _has_video(file_data: bytes) -> bool:
    has_marker = any(marker in file_data for marker in MOTION_PHOTO_MARKERS)
    return has_marker or bool(APPENDED_VIDEO_PATTERN.search(file_data))
