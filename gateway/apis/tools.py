"""A request's tools, and what the model may do with them, in one form for every API."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gateway.apis.checks import check_schemas
from gateway.errors import invalid

Function = dict[str, Any]
"""`name`, and optionally `description`, `parameters` and `strict`."""

_NAME = re.compile(r"[\w.:/-]{1,256}")


@dataclass(frozen=True)
class ToolUse:
    functions: Sequence[Function] = ()
    callable: Sequence[Function] = ()
    is_forced: bool = False
    is_parallel: bool = True


def read_tool_use(
    functions: Sequence[Function], choice: str | None, only: Iterable[str] | None, is_parallel: bool
) -> ToolUse:
    """`choice` is auto, none or required, among the names in `only`. Raises ApiError."""
    names = {function["name"] for function in functions}
    for function in functions:
        if function.get("strict"):  # any other schema is only shown to the model
            check_schemas("tools", [function.get("parameters")], function["name"])
    allowed = names if only is None else set(only)
    if unknown := allowed - names:
        raise invalid("tool_choice", f"{min(unknown)[:80]!r} is not in `tools`")
    if choice == "required" and not allowed:
        raise invalid("tool_choice", "asks for a call, but allows no tool")
    usable = [] if choice == "none" else [f for f in functions if f["name"] in allowed]
    return ToolUse(functions, usable, choice == "required", is_parallel)


def check_names(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if not _NAME.fullmatch(name):
            problem = "must be 1 to 256 letters, digits or characters of `_.:/-`"
            raise invalid("tools", f"the name {name[:80]!r} {problem}")
        if name in seen:
            raise invalid("tools", f"two tools are named {name!r}")
        seen.add(name)


def check_declarations(param: str, holders: Any) -> None:
    """Before validation, which would take "yes" for true, and refuse `[]` for "no arguments".

    Other faults are left to it.
    """
    for holder in holders if isinstance(holders, list) else ():
        if not isinstance(holder, dict):
            continue
        if not isinstance(holder.get("strict"), bool | None):
            name = str(holder.get("name", ""))[:80]
            raise invalid(param, f"`strict` of {name!r} must be true or false")
        if holder.get("input_schema", ...) in (None, [], True):
            holder["input_schema"] = {}
        elif holder.get("parameters") in ([], True):
            holder["parameters"] = {}
        for key in ("function", "json_schema", "tools"):
            if inner := holder.get(key):
                check_declarations(param, inner if key == "tools" else [inner])


def read_allowed_tools(given: Any) -> tuple[str, list[str]]:
    """The mode and the names of an `allowed_tools` choice, in Chat's form or in Responses'."""
    try:
        mode, names = given.get("mode") or "auto", []
        for tool in given["tools"]:
            if tool["type"] in ("function", "custom"):
                name = tool.get(tool["type"], tool)["name"]
                names.append(f"{tool['namespace']}__{name}" if tool.get("namespace") else name)
            elif tool["type"] == "tool_search":
                names.append("tool_search")
        if mode in ("auto", "required", "none") and all(isinstance(n, str) for n in names):
            return mode, names
    except (AttributeError, KeyError, TypeError):
        pass
    raise invalid("tool_choice", "allowed_tools needs a `mode` and a list of named `tools`")
