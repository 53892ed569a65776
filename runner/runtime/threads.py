"""Threads that read and write files while the model runs, with bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def read_ahead(items: Iterable[Item], threads: int = 1) -> Iterator[Item]:
    """Yield the items while a thread produces the next one. With `threads=0`, just yield them."""
    if not threads:
        yield from items
        return
    boxed = ([item] for item in items)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(next, boxed, None)
        while box := future.result():
            future = pool.submit(next, boxed, None)
            yield box.pop()


def threaded_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """Like `map`, but call `function` in threads while the caller produces the next items.

    Results keep their order. If producing an item fails, the calls that have started finish first.
    """
    if not threads:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            oldest = [pending.popleft().result()] if len(pending) == threads else []
            pending.append(pool.submit(function, item))
            yield from oldest
        while pending:
            yield pending.popleft().result()
