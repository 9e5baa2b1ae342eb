"""The sending half of a multiplexed stream."""

import asyncio
from collections.abc import AsyncIterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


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

    async def batches(self) -> AsyncIterator[list[Item]]:
        while self._items or not self._closed:
            await self._wakeup.wait()
            self._wakeup.clear()
            if self._items:
                batch, self._items = self._items, []
                yield batch
