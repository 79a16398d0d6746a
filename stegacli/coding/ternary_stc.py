"""A ternary syndrome-trellis code, which embeds a message by the cheapest set of ±1 changes.

Each trit is a weighted sum, modulo 3, of some carrier values, so extraction needs no costs. The message is
split into runs, which are solved as a batch. Stored formats depend on all but `find_min_cost_changes`.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from numpy.typing import NDArray

from stegacli.coding.orthogonal_transform import FloatArray
from stegacli.crypto.stream import KeyedStream

TritArray = NDArray[np.int8]
CostArray = NDArray[np.int16]

CONSTRAINT_HEIGHT = 5  # the number of trits that one column affects
STATE_COUNT = 3**CONSTRAINT_HEIGHT
MAX_RUN_TRITS = 120
# With more values per trit than this, a column is the sum of several values, and the cheapest is changed.
MAX_COLUMNS_PER_TRIT = 24
# Bits are converted to trits in groups: 2¹⁹ is just under 3¹².
GROUP_BITS = 19
GROUP_TRITS = 12
CHANGE_VALUES = (0, 1, -1)

# Costs are quantized so that path costs fit in 16 bits.
TYPICAL_COST = 40
MAX_FINITE_COST = 1200
WET_COST = 8000  # replaces an infinite cost
UNREACHABLE_COST = 20_000
MAX_COST_SAMPLE_SIZE = 200_000  # larger cost arrays are subsampled to estimate the typical cost
MAX_HISTORY_BYTES = 160 << 20

# The base-3 digits of each state, least significant first.
_STATE_DIGITS = np.arange(STATE_COUNT)[:, None] // 3 ** np.arange(CONSTRAINT_HEIGHT) % 3
_BIT_SHIFTS = np.arange(GROUP_BITS, dtype=np.int32)
_TRIT_WEIGHTS = 3 ** np.arange(GROUP_TRITS, dtype=np.int32)


def count_trits(data_bytes: int) -> int:
    return _count_groups(data_bytes) * GROUP_TRITS


def convert_bytes_to_trits(data: bytes) -> TritArray:
    bits = np.unpackbits(np.frombuffer(data, np.uint8), count=_count_groups(len(data)) * GROUP_BITS)
    group_values = bits.reshape(-1, GROUP_BITS) @ (1 << _BIT_SHIFTS)
    return (group_values[:, None] // _TRIT_WEIGHTS % 3).astype(np.int8).ravel()


def convert_trits_to_bytes(trits: TritArray, data_bytes: int) -> bytes:
    group_values = trits[: count_trits(data_bytes)].reshape(-1, GROUP_TRITS) @ _TRIT_WEIGHTS
    return np.packbits(group_values[:, None] >> _BIT_SHIFTS & 1).tobytes()[:data_bytes]


class TernarySyndromeTrellisCode:
    """The code for `trit_count` trits, in as many of `available_values` as divide evenly among the runs.

    `carrier_shape` is (values per column, columns per run, runs).
    """

    def __init__(self, stream: KeyedStream, trit_count: int, available_values: int) -> None:
        self._trit_count = trit_count
        run_count = -(-trit_count // MAX_RUN_TRITS)
        self._run_trits = -(-trit_count // run_count)
        values_per_run = available_values // run_count
        values_per_column = -(-values_per_run // (MAX_COLUMNS_PER_TRIT * self._run_trits))
        column_count = values_per_run // values_per_column
        self.carrier_shape = (values_per_column, column_count, run_count)

        self._block_starts = np.arange(self._run_trits + 1) * column_count // self._run_trits
        # The first trit of a parity-check column is 1, and its last is not 0. The columns in one block,
        # which start at the same message trit, are distinct.
        block_widths = np.diff(self._block_starts)
        permutations = stream.draw_permutations(len(block_widths), 2 * STATE_COUNT // 9)
        upper_digits = permutations[np.arange(permutations.shape[1]) < block_widths[:, None]]
        self._check_columns = 3 * (upper_digits + STATE_COUNT // 9) + 1

    def compute_syndrome(self, carrier: NDArray[np.integer]) -> TritArray:
        """Return the message that `carrier` encodes."""
        _, _, run_count = self.carrier_shape
        column_values = (carrier.sum(0, np.int32) % 3).astype(np.int8)
        syndrome = np.zeros((self._run_trits + CONSTRAINT_HEIGHT, run_count), np.int8)
        for delay, weights in enumerate(_STATE_DIGITS[self._check_columns].T.astype(np.int8)):
            block_sums = np.add.reduceat(
                column_values * weights[:, None], self._block_starts[:-1], dtype="i1"
            )
            syndrome[delay : delay + self._run_trits] += block_sums % 3
        return (syndrome[: self._run_trits].T.ravel()[: self._trit_count] % 3).astype(np.int8)

    def find_min_cost_changes(
        self,
        carrier: NDArray[np.integer],
        increment_costs: FloatArray,
        decrement_costs: FloatArray,
        message: TritArray,
    ) -> TritArray:
        """Return the changes (0 or ±1) to add to `carrier` so that its syndrome is `message`.

        The costs have the shape of `carrier`. An infinite cost is incurred only if there is no alternative.
        """
        padding_trits = -self._trit_count % self._run_trits
        residual = np.pad((message - self.compute_syndrome(carrier)) % 3, (0, padding_trits))
        run_residuals = residual.reshape(-1, self._run_trits).T
        column_costs = self._quantize_costs(np.stack([increment_costs.min(0), decrement_costs.min(0)]))
        column_changes = self._solve_runs(column_costs, run_residuals)

        # The change of a column is applied to the value in it for which that change is cheapest.
        columns, runs = np.nonzero(column_changes)
        signs = column_changes[columns, runs]
        value_costs = np.where(
            signs > 0, increment_costs[:, columns, runs], decrement_costs[:, columns, runs]
        )
        changes = np.zeros(self.carrier_shape, np.int8)
        changes[value_costs.argmin(0), columns, runs] = signs
        return changes

    def _quantize_costs(self, costs: FloatArray) -> CostArray:
        """Scale (2, columns, runs) `costs` so that the cost of a typical change is TYPICAL_COST."""
        sampled_costs = costs.min(0).ravel()[:: 1 + costs.size // MAX_COST_SAMPLE_SIZE]
        # Each trit needs about a third of a change, so the changes that are made lie below this quantile.
        quantile = min(0.5, 0.5 * self._trit_count / costs[0].size)
        typical_cost = np.quantile(np.minimum(sampled_costs, 1e30), quantile, method="lower")
        scaled_costs = (costs * (TYPICAL_COST / typical_cost)).clip(1, MAX_FINITE_COST)
        return np.where(np.isinf(costs), WET_COST, scaled_costs).astype(np.int16)

    def _solve_runs(self, costs: CostArray, residuals: TritArray) -> TritArray:
        """Return the (columns, runs) changes. Batches of runs are solved on two threads."""
        _, column_count, run_count = self.carrier_shape
        history_bytes_per_run = 2 * STATE_COUNT * column_count
        batch_size = max(1, min(-(-run_count // 2), MAX_HISTORY_BYTES // history_bytes_per_run))
        if batch_size <= 64 and run_count <= 128:  # threads do not speed up so few runs
            batch_size = run_count

        def solve_batch(first_run: int) -> TritArray:
            batch = np.s_[..., first_run : first_run + batch_size]
            batch_costs = costs[batch].copy()
            history = self._compute_path_costs(batch_costs, residuals[batch])
            return self._trace_back(history, batch_costs, residuals[batch])

        with ThreadPoolExecutor(2) as executor:
            return np.hstack(list(executor.map(solve_batch, range(0, run_count, batch_size))))

    def _compute_path_costs(self, costs: CostArray, residuals: TritArray) -> CostArray:
        """Run the forward Viterbi pass, and return the (columns + 1, states, runs) costs before each column.

        A state is the effect of the changes so far on the next CONSTRAINT_HEIGHT trits.
        """
        _, column_count, run_count = costs.shape
        run_indices = np.arange(run_count)
        predecessors = _build_predecessor_table()
        history = np.empty((column_count + 1, STATE_COUNT, run_count), np.int16)
        history[0] = UNREACHABLE_COST
        history[0, 0] = 0
        changed_costs = np.empty((2, STATE_COUNT, run_count), np.int16)  # for +1 and for −1
        for trit_index, required_trits in enumerate(residuals):
            block_end = self._block_starts[trit_index + 1]
            for column in range(self._block_starts[trit_index], block_end):
                history[column].take(predecessors[self._check_columns[column], 1:], 0, changed_costs, "clip")
                changed_costs += costs[:, column, None]
                np.minimum(changed_costs[0], changed_costs[1], out=changed_costs[0])
                np.minimum(history[column], changed_costs[0], out=history[column + 1])

            # Only states whose lowest trit is the required one survive, and that trit is shifted out.
            # Subtracting the minimum prevents overflow.
            path_costs = history[block_end]
            surviving_costs = path_costs.reshape(-1, 3, run_count)[:, required_trits, run_indices]
            path_costs[: STATE_COUNT // 3] = np.where(
                surviving_costs < UNREACHABLE_COST, surviving_costs - surviving_costs.min(0), UNREACHABLE_COST
            )
            path_costs[STATE_COUNT // 3 :] = UNREACHABLE_COST
        return history

    def _trace_back(self, history: CostArray, costs: CostArray, residuals: TritArray) -> TritArray:
        """Return the (columns, runs) changes on the cheapest path through `history`."""
        _, column_count, run_count = costs.shape
        run_indices = np.arange(run_count)
        predecessors = _build_predecessor_table()
        choice_costs = np.concatenate([np.zeros_like(costs[:1]), costs])  # in the order of CHANGE_VALUES
        choices = np.empty((column_count, run_count), np.int8)
        states = history[-1].argmin(0)
        for trit_index in reversed(range(len(residuals))):
            states = 3 * states + residuals[trit_index]
            for column in reversed(range(self._block_starts[trit_index], self._block_starts[trit_index + 1])):
                previous_states = predecessors[self._check_columns[column]].take(states, 1)
                previous_costs = history[column].take(previous_states * run_count + run_indices)
                column_choices = (previous_costs + choice_costs[:, column]).argmin(0)
                choices[column] = column_choices
                states = previous_states[column_choices, run_indices]
        return np.array(CHANGE_VALUES, np.int8)[choices]


def _count_groups(data_bytes: int) -> int:
    return -(-8 * data_bytes // GROUP_BITS)


@cache
def _build_predecessor_table() -> NDArray[np.intp]:
    """Return the previous state, indexed by parity-check column, index into CHANGE_VALUES, and state."""
    changes = np.array(CHANGE_VALUES)[:, None, None]
    previous_digits = (_STATE_DIGITS - changes * _STATE_DIGITS[:, None, None]) % 3
    return previous_digits @ 3 ** np.arange(CONSTRAINT_HEIGHT)
