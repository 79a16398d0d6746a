import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stegacli.coding.erasure import ErasureCode
from stegacli.coding.ldpc import LdpcCode


def transmit_over_awgn(code, blocks, code_rate, eb_n0_db):
    """Encode `blocks`, add Gaussian noise at `eb_n0_db` per message bit, and return the decoded blocks."""
    signs = 1 - 2.0 * code.encode_blocks(blocks, round(code.message_bits / code_rate))
    noise_variance = 1 / (2 * code_rate * 10 ** (eb_n0_db / 10))
    received = signs + np.random.default_rng(0).normal(0, noise_variance**0.5, signs.shape)
    return code.decode_blocks((2 * received / noise_variance).astype(np.float32))


def transmit_symbols(code, data, symbol_indices):
    for symbol_index in symbol_indices:
        code.receive_symbol(symbol_index, code.encode_symbol(data, symbol_index))


@settings(max_examples=25)
@given(st.binary(min_size=1, max_size=300), st.sampled_from([0.75, 0.5, 0.2, 1 / 16]))
def test_ldpc_round_trips_any_block_size_at_any_rate(block, code_rate):
    assert transmit_over_awgn(LdpcCode(len(block)), [block], code_rate, 7) == [block]


@pytest.mark.parametrize(
    ("code_rate", "shannon_limit_db", "gap_db"),  # the limits are those of a binary-input channel
    [(0.75, 1.63, 1), (0.5, 0.19, 1), (0.2, -0.96, 1), (1 / 16, -1.4, 1.4)],
)
def test_ldpc_decodes_near_the_shannon_limit_and_returns_none_below_it(code_rate, shannon_limit_db, gap_db):
    blocks = [np.random.default_rng(seed).bytes(1000) for seed in range(3)]
    code = LdpcCode(1000)
    assert transmit_over_awgn(code, blocks, code_rate, shannon_limit_db + gap_db) == blocks
    assert transmit_over_awgn(code, blocks, code_rate, shannon_limit_db - 0.5) == [None] * 3


def test_ldpc_returns_none_for_zero_llrs():
    assert LdpcCode(40).decode_blocks(np.zeros((2, 1000), np.float32)) == [None, None]


@given(st.integers(1, 1500), st.integers(1, 9), st.randoms(use_true_random=False))
def test_erasure_code_decodes_from_any_subset_with_two_extra_symbols(data_bytes, symbol_bytes, rng):
    symbol_bytes = max(symbol_bytes, data_bytes // 128 + 1)  # keeps the data in one generation
    data = rng.randbytes(data_bytes)
    code = ErasureCode(data_bytes, symbol_bytes)
    symbol_indices = rng.sample(range(2 * code.source_symbol_count + 9), code.source_symbol_count + 2)
    for received_count, symbol_index in enumerate(symbol_indices):
        if received_count < code.source_symbol_count:
            assert code.get_decoded_data() is None
        transmit_symbols(code, data, [symbol_index])
    assert code.get_decoded_data() == data


def test_erasure_code_spreads_a_burst_of_losses_over_generations():
    data = np.random.default_rng(0).bytes(4001)
    code = ErasureCode(4001, 8)
    transmit_symbols(code, data, range(100))
    transmit_symbols(code, data, range(250, code.source_symbol_count + 146))
    assert code.get_decoded_data() is None
    assert 0.98 < code.received_fraction < 1
    transmit_symbols(code, data, range(1000, 1012))
    assert code.get_decoded_data() == data


def test_ldpc_and_erasure_codes_match_version_1_vectors():
    data = bytes(range(100))
    code = LdpcCode(100)
    codeword = code.encode_blocks([data], code.max_codeword_bits)
    assert hashlib.sha256(codeword.tobytes()).hexdigest()[:16] == "77c7524332a59450"
    assert ErasureCode(100, 4).encode_symbol(data, 77).hex() == "9fef7f0f"
