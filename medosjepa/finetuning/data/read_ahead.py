"""Prefetching: threads read the next batches while the device works on this one."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Batch = TypeVar("Batch")


def read_ahead(
    read: Callable[[int], Batch], steps: Iterable[int], threads: int
) -> Generator[Batch, None, None]:
    """Yield `read(step)` for each step, in order, reading up to `threads` steps ahead.

    With 0 threads, the calling thread reads. Closing the generator ends the threads.
    """
    if not threads:
        yield from map(read, steps)
        return
    executor = ThreadPoolExecutor(threads, thread_name_prefix="read-ahead")
    pending: deque[Future[Batch]] = deque()
    try:
        for step in steps:
            pending.append(executor.submit(read, step))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
