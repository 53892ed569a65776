"""Threads that read before the model and write after it, with few frames in memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def read_ahead(items: Iterable[Item], threads: int = 1) -> Iterator[Item]:
    """While one item is used, a thread makes the next. With no threads this changes nothing."""
    if not threads:
        yield from items
        return
    boxed = ([item] for item in items)
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, boxed, None)
        while box := coming.result():
            coming = pool.submit(next, boxed, None)
            yield box.pop()


def mapped(
    function: Callable[[Item], Outcome], items: Iterable[Item], threads: int
) -> Generator[Outcome, None, None]:
    """`map`, whose calls run in threads while this one makes the next items.

    If making an item fails, the calls that have begun are finished first.
    """
    if not threads:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Outcome]] = deque()
        for item in items:
            oldest = [pending.popleft().result()] if len(pending) == threads else []
            pending.append(pool.submit(function, item))
            yield from oldest
        while pending:
            yield pending.popleft().result()
