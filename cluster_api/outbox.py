"""The sending half of a multiplexed stream."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")

_BATCH_BYTES = 32 << 20


class Outbox(Generic[Item]):
    """Items put while the last batch was being sent go out together. For one event loop."""

    def __init__(self) -> None:
        self._items: list[Item] = []
        self._wakeup = asyncio.Event()
        self._closed = False

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: Item) -> None:
        if not self._closed:
            if not self._items:
                self._wakeup.set()
            self._items.append(item)

    def close(self) -> None:
        """Batches end after what is already here."""
        self._closed = True
        self._wakeup.set()

    async def batches(
        self, size_of: Callable[[Item], int] | None = None
    ) -> AsyncIterator[list[Item]]:
        """Give `size_of` if items can be large: a message over gRPC's limit ends its stream."""
        while self._items or not self._closed:
            await self._wakeup.wait()
            self._wakeup.clear()
            if self._items:
                batch, self._items = self._items, []
                if size_of is None or len(batch) == 1:
                    yield batch
                    continue
                for part in _split(batch, size_of):
                    yield part


def _split(items: list[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    start, num_bytes = 0, 0
    for index, size in enumerate(map(size_of, items)):
        if index > start and num_bytes + size > _BATCH_BYTES:
            yield items[start:index]
            start, num_bytes = index, 0
        num_bytes += size
    yield items[start:]
