import itertools
import threading

import pytest

from stegacli.calls import enter_call, get_current_call
from stegacli.threads import PREFETCH_COUNT, prefetch_items


def test_prefetch_yields_items_in_order_before_raising_an_error():
    def generate_items():
        yield from (0, None, [], "last")
        raise KeyError("late")

    items = prefetch_items(generate_items())
    assert list(itertools.islice(items, 4)) == [0, None, [], "last"]
    with pytest.raises(KeyError, match="late"):
        next(items)


def test_prefetch_reads_at_most_prefetch_count_items_ahead():
    counter = itertools.count()
    assert list(itertools.islice(prefetch_items(counter), 5)) == [0, 1, 2, 3, 4]
    assert next(counter) <= 5 + PREFETCH_COUNT


def test_prefetch_runs_on_another_thread_in_the_same_call_context():
    def generate_thread_and_call():
        yield threading.current_thread(), get_current_call()

    with enter_call() as call:
        ((producer_thread, producer_call),) = prefetch_items(generate_thread_and_call())
    assert producer_thread is not threading.current_thread()
    assert producer_call is call
