"""Pairing tools' results with their calls.

K3's prompt has no call ids. A result carries its tool's name, and is numbered by its place.
"""

from itertools import groupby
from operator import itemgetter

from gateway.conversation import Message

_UNKNOWN_TOOL = "unknown"


def label_results(
    messages: list[Message], ignored: set[str], names: dict[str, str]
) -> list[Message]:
    """Gives each result its `tool`, in place, and returns each run of them in its calls' order.

    `names` has the tools of earlier calls, by id, and gets those of the calls in `messages`.
    """
    ordered, calls = list[Message](), _Calls(ignored, names)
    for role, run in groupby(messages, key=itemgetter("role")):
        if role == "tool":
            ordered += calls.answer(list(run), ordered[-1] if ordered else None)
            continue
        for message in run:
            ordered.append(message)
            if role == "assistant":
                calls.begin(message)
    return ordered


class _Calls:
    """The calls so far in one history. Only the last assistant message's have places."""

    def __init__(self, ignored: set[str], names: dict[str, str]) -> None:
        self._ignored, self._names = ignored, names
        self._open: dict[int, Message] = {}  # by place, until answered
        self._places: dict[str, list[int]] = {}  # by call id, which a server may have repeated

    def begin(self, message: Message) -> None:
        self._open, self._places = dict(enumerate(message.get("tool_calls", ()))), {}
        for place, call in reversed(self._open.items()):
            name = call["function"]["name"]
            # Moonshot's older models named a call by its tool and its place.
            for call_id in (f"{name}:{place}", call["id"]):
                self._names[call_id] = name
                self._places.setdefault(call_id, []).append(place)

    def answer(self, run: list[Message], previous: Message | None) -> list[Message]:
        places = [self._take(each) for each in run]
        if len(run) == 1 and places[0] is not None:
            del run[0]["tool_call_id"]
            return run
        # Where no id is known, as after a proxy has rewritten them, the order decides.
        is_by_order = previous is not None and previous["role"] == "assistant"
        is_by_order &= not any("tool" in each for each in run)
        is_sorted = True
        for each in run:
            # Without its id, or the encoder would pair it again, by rules of its own.
            call_id = each.pop("tool_call_id", None)
            if "tool" not in each:
                is_sorted &= call_id is not None and "name" not in each  # as in K3's own encoder
                self._guess(each, call_id, is_by_order)
        if not is_sorted:
            return run
        # Results whose call is gone go last, so that the others keep their numbers.
        keys = (float("inf") if place is None else place for place in places)
        return [each for _, each in sorted(zip(keys, run, strict=True), key=itemgetter(0))]

    def _take(self, result: Message) -> int | None:
        """Labels a result whose id is known. Returns its call's place, if that was still open."""
        if (call_id := result.get("tool_call_id")) not in self._names:
            return None
        result["tool"], places = self._names[call_id], self._places.get(call_id)
        while places:
            if call := self._open.pop(place := places.pop(), None):
                result["tool"] = call["function"]["name"]
                return place
        return None

    def _guess(self, result: Message, call_id: str | None, is_by_order: bool) -> None:
        name = result.get("name")
        if self._open:
            place, call = next(iter(self._open.items()))
            may_be_next = is_by_order or not (call_id and call["id"])
            if name == call["function"]["name"] or (may_be_next and not name):
                name = self._open.pop(place)["function"]["name"]
        if not name or (call_id and "name" not in result):
            self._ignored.add("tool_call_id")
        result["tool"] = name or _UNKNOWN_TOOL
