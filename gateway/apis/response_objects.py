"""vLLM's Responses objects and events, made valid by the Open Responses schema."""

import time
from typing import Any

Json = dict[str, Any]

_EFFORTS = {"minimal": "low", "max": "xhigh"}  # the schema has no word for these


def conform_response(response: Json, tool_choice: Any) -> Json:
    """In place. `tool_choice` is the client's `allowed_tools`, if it sent that."""
    has_ended = response["status"] == "completed"
    response["completed_at"] = int(time.time()) if has_ended else None
    response |= {"error": response.get("error"), "store": False}
    response["top_logprobs"] = response["top_logprobs"] or 0
    response["metadata"] = response["metadata"] or {}
    response["tool_choice"] = tool_choice or response["tool_choice"]
    text = response["text"] = _without_nulls(response["text"] or {})
    wanted = text.setdefault("format", {"type": "text"})
    if wanted["type"] == "json_schema":
        wanted["strict"] = bool(wanted.get("strict"))
    if reasoning := response["reasoning"]:
        reasoning["effort"] = _EFFORTS.get(reasoning["effort"], reasoning["effort"])
    response["output"] = [conform_item(item) for item in response["output"]]
    for item in response["output"]:
        if item["type"] == "custom_tool_call":  # vLLM gives it none
            item.setdefault("status", "completed")
    if response["status"] == "incomplete" and response["output"]:
        response["output"][-1]["status"] = "incomplete"
    return response


def conform_item(item: Json) -> Json:
    """A field that an item lacks is absent, not null."""
    item = _without_nulls(item)
    if "content" in item:
        item["content"] = [conform_part(part) for part in item["content"]]
    return item


def conform_part(part: Json) -> Json:
    if part["type"] == "output_text":
        part["logprobs"] = part.get("logprobs") or []
    return part


def _without_nulls(value: Json) -> Json:
    return {name: each for name, each in value.items() if each is not None}
