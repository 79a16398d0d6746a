import zlib
from contextlib import suppress

import komm
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stegacli import Bits, InputError
from stegacli.coding import convolutional
from stegacli.coding.lattice import DitheredLattice
from stegacli.coding.payload_format import MAX_PAYLOAD_BYTES, count_payload_bits, pack_payload, unpack_payload
from stegacli.coding.ternary_stc import (
    TernarySyndromeTrellisCode,
    convert_bytes_to_trits,
    convert_trits_to_bytes,
)
from stegacli.crypto.aead import AeadCipher
from stegacli.crypto.stream import KeyedStream

SECRET = bytes(32)
PAYLOADS = st.text("01", min_size=1).map(Bits) | st.text(min_size=1) | st.binary(min_size=1)


@given(PAYLOADS)
def test_payload_round_trips_with_at_most_one_byte_of_overhead(payload):
    packed = pack_payload(payload)
    payload_bytes = -(-count_payload_bits(payload) // 8)
    assert unpack_payload(packed) == payload
    assert len(packed) <= 1 + payload_bytes


@pytest.mark.parametrize(
    "payload", ["la " * 500, bytes(1500), Bits("001" * 4001)], ids=["text", "bytes", "bits"]
)
def test_repetitive_payload_is_compressed(payload):
    packed = pack_payload(payload)
    assert len(packed) < 40
    assert unpack_payload(packed) == payload


@given(st.integers(0, 255), st.binary())
def test_unpacking_arbitrary_bytes_returns_a_payload_or_raises_input_error(header, data):
    with suppress(InputError):
        assert isinstance(unpack_payload(bytes([header]) + data), Bits | str | bytes)


def test_payload_that_decompresses_past_the_limit_is_rejected():
    compressed_bytes_header = b"\x48"
    compressed_data = zlib.compress(bytes(MAX_PAYLOAD_BYTES + 1), 1, -15)
    with pytest.raises(InputError):
        unpack_payload(compressed_bytes_header + compressed_data)


def test_bits_ignore_white_space_and_report_an_invalid_character():
    assert Bits("\ufeff00 10\r\n\t1\u00a00\n").digits == "001010"
    with pytest.raises(InputError, match=r"'O' \(latin capital letter o\) at character 3"):
        Bits("01O1")


@given(st.binary(min_size=1), st.sampled_from([0, 12]), st.integers(0))
def test_aead_decrypts_only_intact_ciphertext_with_its_secret_and_label(plaintext, nonce_bytes, bit_index):
    cipher = AeadCipher("a", nonce_bytes)
    ciphertext = cipher.encrypt(SECRET, plaintext)
    assert cipher.decrypt(SECRET, ciphertext) == plaintext
    assert len(ciphertext) == len(plaintext) + cipher.overhead_bytes
    is_deterministic = cipher.encrypt(SECRET, plaintext) == ciphertext
    assert is_deterministic == (nonce_bytes == 0)

    bit_mask = 1 << (bit_index % (8 * len(ciphertext)))
    corrupted_ciphertext = (int.from_bytes(ciphertext) ^ bit_mask).to_bytes(len(ciphertext))
    assert cipher.decrypt(SECRET, corrupted_ciphertext) is None
    assert cipher.decrypt(b"x" * 32, ciphertext) is None
    assert AeadCipher("b", nonce_bytes).decrypt(SECRET, ciphertext) is None


@given(st.integers(1, 1500))
def test_convolutional_code_corrects_isolated_errors_at_any_length(bit_count):
    bits = np.random.default_rng(bit_count).integers(2, size=bit_count, dtype=np.uint8)
    soft_bits = 1 - 2 * convolutional.encode_bits(bits).astype(np.float32)
    soft_bits[bit_count % 19 :: 19] *= -1
    assert np.array_equal(convolutional.decode_bits(soft_bits), bits)


def test_convolutional_encoder_and_decoder_match_komm():
    # komm's polynomials have the newest input in their lowest bit.
    polynomials = [int(f"{polynomial:09b}"[::-1], 2) for polynomial in convolutional.GENERATOR_POLYNOMIALS]
    komm_code = komm.TerminatedConvolutionalCode(
        komm.ConvolutionalCode([polynomials]), 500, "zero-termination"
    )
    rng = np.random.default_rng(0)
    bits = rng.integers(2, size=500, dtype=np.uint8)
    expected_codeword = komm_code.encode(bits)
    assert np.array_equal(convolutional.encode_bits(bits), expected_codeword)

    soft_bits = (1 - 2.0 * expected_codeword + rng.normal(0, 0.88, 1016)).astype(np.float32)
    decoded_bits = convolutional.decode_bits(soft_bits)
    assert np.array_equal(decoded_bits, komm.ViterbiDecoder(komm_code, "soft").decode(soft_bits))
    channel_error_rate = ((soft_bits < 0) != expected_codeword).mean()
    assert channel_error_rate > 0.1
    assert (decoded_bits != bits).mean() < 0.05


@given(st.binary(min_size=18, max_size=200), st.floats(12, 130), st.floats(0, 0.6))
def test_lattice_extraction_needs_no_length_step_or_blur(data, step, blur):
    rng = np.random.default_rng(len(data))
    values, sharpened = rng.normal(0, [[60], [20]], (2, 4000)).astype(np.float32)
    lattice = DitheredLattice(KeyedStream(SECRET, "a"), 4000)
    points = lattice.quantize_to_message(values / np.float32(step), data)
    values[: len(points)] = step * (points + rng.normal(0, 0.11, len(points)))

    filtered_values = np.stack([values - np.float32(blur) * sharpened, sharpened])
    candidates = lattice.search_gain_candidates(*filtered_values, (9, 150))
    candidate_positions = lattice.select_gain_candidates(filtered_values, candidates) @ filtered_values
    assert data in map(lattice.extract_message, candidate_positions)


@given(st.binary(max_size=300))
def test_bytes_round_trip_through_trits(data):
    assert convert_trits_to_bytes(convert_bytes_to_trits(data), len(data)) == data


@given(st.integers(1, 400), st.floats(2, 70))
def test_ternary_stc_embeds_any_message(trit_count, values_per_trit):
    rng = np.random.default_rng(trit_count)
    value_count = int(trit_count * values_per_trit) + 8
    code = TernarySyndromeTrellisCode(KeyedStream(SECRET, "a"), trit_count, value_count)
    carrier = rng.integers(-99, 99, code.carrier_shape)
    message = rng.integers(3, size=trit_count, dtype=np.int8)
    cost_values = np.array([1, 255, np.inf], "f4")
    increment_costs, decrement_costs = rng.choice(cost_values, (2, *code.carrier_shape), p=[0.1, 0.8, 0.1])
    changes = code.find_min_cost_changes(carrier, increment_costs, decrement_costs, message)
    assert np.array_equal(code.compute_syndrome(carrier + changes), message)


def test_ternary_stc_makes_few_changes_and_avoids_high_costs():
    rng = np.random.default_rng(0)
    code = TernarySyndromeTrellisCode(KeyedStream(SECRET, "a"), 4800, 19_200)
    carrier = rng.integers(256, size=code.carrier_shape)
    message = rng.integers(3, size=4800, dtype=np.int8)
    unit_costs = np.ones(code.carrier_shape, "f4")
    changes = code.find_min_cost_changes(carrier, unit_costs, unit_costs, message)
    assert np.count_nonzero(changes) < 1450  # the rate-distortion bound is 1,180

    is_expensive, is_wet = rng.random((2, *code.carrier_shape)) < 0.3
    increment_costs = np.where(is_expensive, 255 * unit_costs, unit_costs)
    decrement_costs = np.where(is_wet, np.inf, unit_costs)
    changes = code.find_min_cost_changes(carrier, increment_costs, decrement_costs, message)
    assert (changes[is_expensive] > 0).sum() < 0.02 * np.count_nonzero(changes)
    assert not (changes[is_wet] < 0).any()
