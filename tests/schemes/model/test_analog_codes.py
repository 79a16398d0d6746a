"""The components of analog JSCC: tile codecs, the channel, the detail solver, layouts and output names."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import compute_psnr, load_sample_image

from stegacli.metrics import convert_psnr_to_mse
from stegacli.nerv import detail
from stegacli.nerv.detail import ROUNDING_NOISE_LEVELS
from stegacli.schemes.attachments.image_names import assign_output_names, validate_image_name
from stegacli.schemes.model.analog_jscc.channel import PILOT_COUNT, AnalogChannel
from stegacli.schemes.model.analog_jscc.spectrum import TileSpectrum
from stegacli.schemes.model.layout import MAX_TILE_SIDE, DetailCapacity, plan_tile_layout

IMAGE_SIZE_LISTS = st.lists(st.tuples(st.integers(1, 1500), st.integers(1, 1500)), min_size=1, max_size=8)
# Every name that matches ([aA]/)?[aA](-2)?(\.jpg)?\.(png|jpg|PNG). This is much faster than `from_regex`.
SIMILAR_NAMES = st.tuples(
    st.sampled_from(["", "a/", "A/"]),
    st.sampled_from(["a", "A"]),
    st.sampled_from(["", "-2"]),
    st.sampled_from(["", ".jpg"]),
    st.sampled_from([".png", ".jpg", ".PNG"]),
).map("".join)


def decode_to_levels(codec, code):
    return codec.decode_tile(code).permute(1, 2, 0).numpy() + 128


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([3, 4]))
def test_codec_with_all_coefficients_is_lossless(height, width, plane_count):
    tile = np.random.default_rng(height).integers(256, size=(height, width, plane_count), dtype=np.uint8)
    codec = TileSpectrum(tile, tile.size).create_codec(1, ROUNDING_NOISE_LEVELS)
    decoded_tile = decode_to_levels(codec, codec.encode_tile(tile))
    assert np.abs(decoded_tile - tile).max() < 0.01


@pytest.mark.parametrize("code_length", [900, 4000])
def test_spectrum_predicts_code_energy_and_error(code_length):
    tile = np.array(load_sample_image("astronaut.png", (64, 48)))
    target_error = convert_psnr_to_mse(40)
    spectrum = TileSpectrum(tile, code_length)
    codec = spectrum.create_codec(target_error, ROUNDING_NOISE_LEVELS)
    code = codec.encode_tile(tile)
    predicted_energy = spectrum.compute_code_energy(target_error, ROUNDING_NOISE_LEVELS)
    assert 0.8 < code.square().sum() / predicted_energy <= 1

    noise = ROUNDING_NOISE_LEVELS * torch.randn(code_length, generator=torch.Generator().manual_seed(0))
    actual_error = np.square(decode_to_levels(codec, code + noise) - tile).mean()
    assert actual_error == pytest.approx(spectrum.truncation_error + target_error, rel=0.15)


@given(st.integers(PILOT_COUNT + 1, 2000), st.integers(0, 499))
def test_channel_recovers_frame_index_and_code_under_rounding_noise(value_count, frame_index):
    rng = np.random.default_rng(value_count)
    channel = AnalogChannel(bytes(32), 500, value_count)
    code = rng.normal(0, 10, channel.code_capacity).astype(np.float32)
    noise = rng.normal(0, ROUNDING_NOISE_LEVELS, value_count).astype(np.float32)
    actual_index, actual_code = channel.demodulate_code(channel.modulate_code(frame_index, code) + noise)
    assert actual_index == frame_index
    assert np.abs(actual_code - code).max() < 6 * ROUNDING_NOISE_LEVELS


def test_channel_rejects_noise_damage_and_wrong_secret():
    rng = np.random.default_rng(0)
    channel = AnalogChannel(bytes(32), 500, 1000)
    for noise_std in np.linspace(0, 12, 1000):
        assert channel.demodulate_code(rng.normal(0, noise_std, 1000).astype(np.float32)) is None
    projections = channel.modulate_code(3, rng.normal(0, 10, 900).astype(np.float32))
    assert AnalogChannel(b"x" * 32, 500, 1000).demodulate_code(projections) is None
    projections[:100] = 0
    assert channel.demodulate_code(projections) is None


def test_channel_decorrelates_identical_codes_across_frames():
    channel = AnalogChannel(bytes(32), 2, 5000)
    code = np.full(4000, 10, np.float32)
    correlation = np.corrcoef(channel.modulate_code(0, code), channel.modulate_code(1, code))[0, 1]
    assert abs(correlation) < 0.06


@pytest.mark.parametrize("level", [0.0, 255.0, 128.0, 17.4])
@pytest.mark.parametrize("depth", [1, 6, 64])
def test_detail_survives_clipping_and_rounding_on_uniform_frame(level, depth):
    torch.manual_seed(0)
    base_frame = torch.full((160, 160, 3), level)
    patterns = detail.create_low_energy_patterns(
        [base_frame], depth, torch.zeros(0, detail.SAMPLES_PER_BLOCK)
    )
    target_projections = 5 * torch.randn(100, depth)
    detail_values = detail.solve_detail_values(base_frame, target_projections, patterns)
    frame = detail.add_detail(base_frame.clone(), detail_values, patterns)
    residuals = detail.project_blocks(detail.round_to_8_bits(frame), patterns) - target_projections
    assert residuals.square().mean().sqrt() < 0.45
    assert compute_psnr(frame.clamp(0, 255), base_frame) > 36


@given(IMAGE_SIZE_LISTS, st.integers(1, 1300), st.integers(1, 800), st.integers(1, 60))
def test_layout_covers_each_pixel_once_within_frame_capacity(
    image_sizes, frame_width, frame_height, frame_count
):
    capacity = DetailCapacity.from_video_shape((frame_width, frame_height), frame_count)
    layout = plan_tile_layout(image_sizes, capacity)
    if layout is None:
        assert capacity.max_pixels < 400 * len(image_sizes)
        return
    coverage_maps = [np.zeros((height, width), np.uint8) for width, height in layout.image_sizes]
    value_counts_by_frame = Counter()
    for tile, code_length in zip(layout.tiles, layout.code_lengths, strict=True):
        coverage_maps[tile.image_index][tile.region] += 1
        value_counts_by_frame[tile.frame_index] += code_length
        assert code_length >= max(4, int(0.86 * tile.area))
        assert max(tile.width, tile.height) <= MAX_TILE_SIDE
    for coverage in coverage_maps:
        assert (coverage == 1).all()
    assert max(value_counts_by_frame.values()) <= capacity.count_code_values(layout.depth)
    assert max(value_counts_by_frame) < frame_count
    if layout.image_sizes != image_sizes:
        assert layout.depth == capacity.max_depth


def test_layout_in_132_frames_of_720p_has_expected_depth_and_sizes():
    capacity = DetailCapacity.from_video_shape((1280, 720), 132)
    thumbnail_layout = plan_tile_layout([(128, 128)] * 132, capacity)
    assert thumbnail_layout.depth == 6
    assert [tile.frame_index for tile in thumbnail_layout.tiles] == list(range(132))
    assert len(plan_tile_layout([(128, 128)], capacity).tiles) == 1
    assert plan_tile_layout([(512, 512)] * 132, capacity).image_sizes == [(512, 512)] * 132

    downscaled_sizes = plan_tile_layout([(4000, 3000)] * 20 + [(100, 100)], capacity).image_sizes
    assert downscaled_sizes[-1] == (100, 100)
    first_width, first_height = downscaled_sizes[0]
    assert first_width / first_height == pytest.approx(4 / 3, abs=0.01)
    assert sum(width * height for width, height in downscaled_sizes) > 0.8 * capacity.max_pixels


def test_output_names_resolve_conflicts():
    names = ["a.jpg", "a.png", "A.PNG", "b.jpeg", "x.png/c.gif", "x.jpg"]
    expected_names = ["a.jpg.png", "a.png", "A-2.png", "b.png", "x.png/c.png", "x.jpg.png"]
    assert assign_output_names(names) == expected_names


@given(st.lists(SIMILAR_NAMES, max_size=12))
def test_output_names_are_distinct_png_names(names):
    output_names = assign_output_names(names)
    assert len({name.casefold() for name in output_names}) == len(names)
    for name in output_names:
        assert validate_image_name(name).endswith(".png")
