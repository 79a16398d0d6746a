"""Contact sheets: rows of captioned images, written as one PNG."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from stegacli.errors import InputError
from stegacli.files.outputs import Output, OutputDestination
from stegacli.files.transaction import write_outputs
from stegacli.media.image.image_io import Pixels, encode_png, limit_size
from stegacli.media.image.tagged_image import TaggedImage

SheetPanel = tuple[str, Pixels]  # caption and image

MAX_SHEET_ROWS = 6
DIFFERENCE_GAIN = 10
BACKGROUND_COLOR = (236, 236, 236)

# Layout dimensions, in pixels.
COVER_PANEL_HEIGHT = 512
FRAME_PANEL_HEIGHT = 240
MIN_COLUMN_WIDTH = 160
CAPTION_HEIGHT = 22
CAPTION_FONT_SIZE = 14
PANEL_GAP = 8


def create_difference_panel(before: Pixels, after: Pixels, gain: int = DIFFERENCE_GAIN) -> SheetPanel:
    """Return a panel of `after` minus `before`, multiplied by `gain` and centered on mid-gray."""
    difference = after[..., :3].astype(np.int16) - before[..., :3]
    return f"difference x{gain}", np.clip(128 + gain * difference, 0, 255).astype(np.uint8)


def create_cover_row(
    name: str, cover: TaggedImage, marked_image: TaggedImage, gaze_points: Sequence[tuple[float, float]]
) -> list[SheetPanel]:
    """Return panels of `cover`, `marked_image` and their difference.

    `gaze_points` are (x, y) fractions of the image size, and are circled in the difference panel.
    """
    size = limit_size(cover.size, 2 * COVER_PANEL_HEIGHT)
    cover_pixels = np.array(cover.resize(size).composite_on_white().convert("RGB"))
    marked_pixels = np.array(marked_image.resize(size).composite_on_white().convert("RGB"))
    caption, difference = create_difference_panel(cover_pixels, marked_pixels)
    difference_image = Image.fromarray(difference)
    draw = ImageDraw.Draw(difference_image)
    radius = max(3, max(size) // 40)
    for x, y in gaze_points:
        draw.circle((x * size[0], y * size[1]), radius, outline="red", width=1 + radius // 6)
    return [
        (f"cover: {name}", cover_pixels),
        ("stego", marked_pixels),
        (f"{caption}, gaze ringed", np.array(difference_image)),
    ]


def create_sheet_output(destination: OutputDestination, force: bool) -> Output:
    """Return the output for a contact sheet. A path must have the suffix .png."""
    output = Output.from_destination(destination, force)
    if output.path and output.path.suffix.lower() != ".png":
        raise InputError(f"{output}: a sheet is a PNG", "Use the suffix .png.")
    return output


class ContactSheet:
    """A context manager that collects rows from several checks, and writes them on exit if there are any."""

    def __init__(self, destination: OutputDestination, force: bool) -> None:
        self._output = create_sheet_output(destination, force)
        self._rows: list[list[SheetPanel]] = []
        self._panel_height = 0

    def add_rows(self, rows: list[list[SheetPanel]], panel_height: int) -> None:
        self._rows += rows
        self._panel_height = max(self._panel_height, panel_height)

    def __enter__(self) -> "ContactSheet":
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        # An error may concern only some of the inputs, so the rows of the others are still written.
        is_interrupted = exception_type is not None and not issubclass(exception_type, Exception)
        if self._rows and not is_interrupted:
            write_outputs({self._output: render_contact_sheet(self._rows, self._panel_height)})


def render_contact_sheet(rows: list[list[SheetPanel]], panel_height: int) -> bytes:
    """Return a PNG of `rows`, with each panel scaled to at most `panel_height` pixels in height."""
    max_panel_size = (2 * panel_height, panel_height)
    image_rows = []
    for panels in rows:
        image_rows.append([ImageOps.contain(Image.fromarray(pixels), max_panel_size) for _, pixels in panels])
    column_widths = []
    for column in zip_longest(*image_rows):
        image_widths = [image.width for image in column if image]
        column_widths.append(max(MIN_COLUMN_WIDTH, *image_widths) + PANEL_GAP)
    row_height = CAPTION_HEIGHT + panel_height + PANEL_GAP
    sheet_size = (sum(column_widths) + PANEL_GAP, len(rows) * row_height + PANEL_GAP)

    sheet = Image.new("RGB", sheet_size, BACKGROUND_COLOR)
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(CAPTION_FONT_SIZE)
    for row_index, panels in enumerate(rows):
        top = PANEL_GAP + row_index * row_height
        for column_index, (caption, _) in enumerate(panels):
            left = PANEL_GAP + sum(column_widths[:column_index])
            while font.getlength(caption) > column_widths[column_index] - PANEL_GAP:
                caption = "..." + caption[4:]
            draw.text((left, top), caption, "black", font)
            image = image_rows[row_index][column_index].convert("RGBA")
            sheet.paste(image, (left, top + CAPTION_HEIGHT), image)
    return encode_png(np.array(sheet))
