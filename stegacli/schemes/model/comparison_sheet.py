"""The rows of the sheet that `verify --sheet` draws: frames, their differences, and their hidden images."""

import math
from itertools import islice

from stegacli.files.inputs import Input
from stegacli.media.image.contact_sheet import MAX_SHEET_ROWS, SheetPanel, create_difference_panel
from stegacli.media.image.image_io import Pixels, get_image_size, read_srgb_pixels
from stegacli.media.video.video import Video
from stegacli.nerv import detail
from stegacli.nerv.model_video import ModelVideo
from stegacli.schemes.model.decoder import ExtractedImages, HiddenImageDecoder


def build_sheet_rows(
    video: Video,
    cover: Video | None,
    decoder: HiddenImageDecoder,
    extracted: ExtractedImages,
    originals: dict[int, Input],
) -> list[list[SheetPanel]]:
    """Return one row of panels for each of up to `MAX_SHEET_ROWS` images. `originals` is by image index."""
    image_indices = _select_image_indices(extracted, originals)
    frame_indices = [extracted.first_frame_indices[image_index] for image_index in image_indices]
    positions = [extracted.frame_positions[frame_index] for frame_index in frame_indices]
    stego_frames = _read_selected_frames(video, positions)
    reference_panels = _build_reference_panels(video, cover, frame_indices)
    names = decoder.get_output_names()

    rows = []
    for row_index, image_index in enumerate(image_indices):
        stego_frame = stego_frames[row_index]
        stego_panel = (f"stego frame {frame_indices[row_index] + 1}", stego_frame)
        if reference_panels:
            reference_panel = reference_panels[row_index]
            _, reference_frame = reference_panel
            panels = [reference_panel, stego_panel, create_difference_panel(reference_frame, stego_frame)]
        else:
            panels = [stego_panel]
        revealed_image = extracted.images[image_index]
        if image_index in originals:
            original_image = read_srgb_pixels(originals[image_index], get_image_size(revealed_image))
            panels.append((f"hidden: {names[image_index]}", original_image))
        panels.append((f"revealed: {names[image_index]}", revealed_image))
        rows.append(panels)
    return rows


def _select_image_indices(extracted: ExtractedImages, originals: dict[int, Input]) -> list[int]:
    """Return evenly spaced indices of the images that have an original, or of all images if none has."""
    candidates = sorted(extracted.images.keys() & originals.keys())
    if not candidates:
        candidates = sorted(extracted.images)
    stride = math.ceil(len(candidates) / MAX_SHEET_ROWS)
    return candidates[::stride]


def _build_reference_panels(video: Video, cover: Video | None, frame_indices: list[int]) -> list[SheetPanel]:
    """Return the frames of `cover`, or else a model's frames without their layers, or else no panels."""
    if cover:
        return [("source", frame) for frame in _read_selected_frames(cover, frame_indices)]
    panels = []
    if isinstance(video, ModelVideo):
        for frame_index in frame_indices:
            base_frame = detail.round_to_8_bits(video.model.render_base_frame(frame_index))
            panels.append(("the network alone", base_frame.byte().cpu().numpy()))
    return panels


def _read_selected_frames(video: Video, positions: list[int]) -> list[Pixels]:
    if isinstance(video, ModelVideo):
        return [video.model.render_frame(position) for position in positions]
    frames = islice(video.read_frames(), max(positions) + 1)
    frames_by_position = {position: frame for position, frame in enumerate(frames) if position in positions}
    return [frames_by_position[position] for position in positions]
