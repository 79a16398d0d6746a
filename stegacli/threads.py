"""Background threads. Codecs, OpenCV and numpy release the GIL while they compute."""

import os
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

Item = TypeVar("Item")
PREFETCH_COUNT = 3
WORKER_COUNT = max(2, min(8, os.cpu_count() or 1))


def prefetch_items(items: Iterable[Item], join: bool = False) -> Generator[Item, None, None]:
    """Yield `items` and raise their errors in order, while a thread produces up to PREFETCH_COUNT more.

    With `join`, closing the generator waits for that thread, so the caller must close it explicitly.
    """
    # Each item is wrapped in a list, so that an empty list can signal the end even if an item is None.
    wrapped_items = ([item] for item in items)
    context = copy_context()
    executor = ThreadPoolExecutor(1)

    def request_item() -> Future[list[Item]]:
        return executor.submit(context.run, lambda: next(wrapped_items, []))

    try:
        pending_futures = deque(request_item() for _ in range(PREFETCH_COUNT))
        while wrapped_item := pending_futures.popleft().result():
            pending_futures.append(request_item())
            yield wrapped_item[0]
    finally:
        executor.shutdown(wait=join, cancel_futures=True)
