"""Pairing tools' results with their calls.

K3's prompt has no call ids. A result carries its tool's name, and is numbered by its place.
"""

from itertools import groupby

from gateway.conversation import Message

_UNKNOWN_TOOL = "unknown"


def label_results(messages: list[Message], ignored: set[str]) -> list[Message]:
    """Gives each result its `tool`, in place, and returns each run of them in its calls' order."""
    ordered: list[Message] = []
    names: dict[str, str] = {}  # by call id, over the whole history
    places: dict[str, int] = {}  # by call id, in the last assistant message
    unanswered: list[str] = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        if role == "assistant":
            for message in run:
                places, calls = {}, message.get("tool_calls", ())
                unanswered = [call["function"]["name"] for call in calls]
                for place, call in reversed(list(enumerate(calls))):
                    # Moonshot's older models named a call by its tool and its place.
                    for call_id in filter(None, (f"{unanswered[place]}:{place}", call["id"])):
                        names[call_id], places[call_id] = unanswered[place], place
        elif role == "tool":
            ids = [message.get("tool_call_id", "") for message in run]
            # Where no id is known, as after a proxy has rewritten them, the order decides.
            is_by_order = not any(call_id in names for call_id in ids)
            for message, call_id in zip(run, ids, strict=True):
                name = names.get(call_id) or message.get("name")
                if not name and unanswered and (is_by_order or not call_id):
                    name = unanswered[0]
                if name in unanswered:
                    unanswered.remove(name)
                if not name:
                    ignored.add("tool_call_id")
                message["tool"] = name or _UNKNOWN_TOOL
            if len(run) > 1:
                run = _in_order(run, places)
        ordered += run
    return ordered


def _in_order(run: list[Message], places: dict[str, int]) -> list[Message]:
    """Results whose call is gone go last, so that the others keep their numbers."""
    if any("name" in each and each.get("tool_call_id") not in places for each in run):
        return run  # as K3's own encoder leaves them
    if not all("tool_call_id" in each for each in run):
        return run
    return sorted(run, key=lambda each: places.get(each["tool_call_id"], len(places)))
