"""Overlap of file I/O with computation."""

import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing


def prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], buffer_size: int = 2
) -> Generator[Result]:
    """Map `function` over `items` in threads, in order, with at most `buffer_size` pending results."""
    with ThreadPoolExecutor(buffer_size) as pool:
        yield from pool.map(function, items, buffersize=buffer_size)


def read_ahead[Item](items: Iterable[Item]) -> Generator[Item]:
    """Yield `items`, none of which may be None, while a background thread produces the next one."""
    iterator = iter(items)
    with closing(prefetch(lambda _: next(iterator, None), itertools.count(), buffer_size=1)) as results:
        while (item := next(results)) is not None:
            yield item
