"""Tools that an Anthropic conversation loads as it goes, declared where they were loaded.

Claude Code adds a tool to `tools` when its search finds one. At the top of the prompt, that would
change every token after it.
"""

from typing import Any

from gateway.conversation import Message


def declare_in_place(request: Any, early: set[str]) -> int:
    """Moves the tools not in `early` to the end of the request's list, and returns their number.

    Each message's `loads` becomes the `tools` that no message before it has declared.
    """
    tools = request.tools or []
    late = [tool for tool in tools if tool.function.name not in early]
    undeclared = {tool.function.name: tool for tool in late}
    messages = []
    for message in request.messages:
        if names := message.pop("loads", None):
            found = (undeclared.pop(name, None) for name in names)
            message["tools"] = [_declaration(tool) for tool in found if tool]
        if not names or message["tools"]:
            messages.append(message)
    request.messages = messages
    tools[:] = [*(tool for tool in tools if tool.function.name in early), *late]
    return len(late)


def _declaration(tool: Any) -> Message:
    function = tool.function.model_dump(exclude_none=True)
    function.pop("defer_loading", None)  # a later `tool_addition` would clear it
    return {"type": "function", "function": function}
