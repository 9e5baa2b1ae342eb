"""Which queued requests may start while those before them cannot."""

from collections.abc import Iterable

from router.scheduling.ticket import QueueEntry

# So many requests that wait for a busy worker are tried. Behind them, only far shorter ones are.
_MAX_PASSED = 4
# Behind a request that finds no room, those up to this share of its length are tried.
_SMALLER_SHARE = 0.75
# They stop once they add up to this many times its length, or they would starve it of memory.
_MAX_OVERTAKING = 4


class QueuePass:
    """One walk through the queue. Owns the entries that it has tried and had to leave there."""

    def __init__(self) -> None:
        self._passed: set[QueueEntry] = set()
        self._roomless: list[QueueEntry] = []

    def next_to_try(self, queue: Iterable[QueueEntry]) -> QueueEntry | None:
        max_seconds = max_tokens = max_priority = float("inf")
        if len(self._passed) >= _MAX_PASSED:
            max_seconds = min(entry.compute_seconds for entry in self._passed) / 2
        for entry in self._roomless:
            num_left = _MAX_OVERTAKING * len(entry.keys) - entry.num_overtaking_tokens
            max_tokens = min(max_tokens, _SMALLER_SHARE * len(entry.keys), num_left)
            max_priority = min(max_priority, entry.ticket.request.priority)
        if len(self._roomless) >= _MAX_PASSED or max_tokens < 1:
            return None
        for entry in queue:
            if entry.ticket.request.priority > max_priority:
                break
            is_small = entry.compute_seconds < max_seconds and len(entry.keys) <= max_tokens
            if is_small and entry not in self._passed:
                return entry
        return None

    def leave(self, entry: QueueEntry, has_room: bool) -> None:
        """It cannot start yet."""
        if has_room:
            self._passed.add(entry)
        else:
            self._roomless.append(entry)

    def note_start(self, entry: QueueEntry) -> None:
        for overtaken in self._roomless:
            overtaken.num_overtaking_tokens += len(entry.keys)
