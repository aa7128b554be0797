"""An ordered, threaded `map` with bounded read-ahead."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_map[T, R](
    function: Callable[[T], R], items: Iterable[T], ahead: int, threads: int = 1
) -> Iterator[R]:
    """Yield `function(item)` for each of `items`, in order.

    Args:
        function: Called in a background thread. An exception is re-raised in the order of `items`.
        items: Consumed lazily, in the caller's thread.
        ahead: The maximum number of results computed in advance of the current one.
        threads: The number of background threads.
    """
    pool = ThreadPoolExecutor(threads)
    futures: collections.deque[Future[R]] = collections.deque()
    try:
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > ahead:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
