"""`baton demo`: a short agent session that shows a handoff and resumed turns."""

import secrets
import time
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton.client import GatewayClient
from baton.commands import options

_SOURCE_LINE = "def step_{0}(state):\n    return state + {0}\n"
# What the agent sends in each turn, and the path that the turn is held to.
_TURNS = (
    ("reads a file", "".join(map(_SOURCE_LINE.format, range(40))), "disaggregated"),
    ("runs the tests", "3 passed, 1 failed: step_7 is off by one.", "auto"),
    ("fixes the bug", "The edit was applied. 4 passed.", "auto"),
)
_COLUMNS = "The agent", "Path", "Prompt", "Reused", "Moved", "Answered in"


def register(app: typer.Typer) -> None:
    app.command()(demo)


def demo(
    url: options.Url = options.DEFAULT_URL,
    api_key: options.ApiKey = None,
    ca_file: options.CaFile = None,
    server_name: options.ServerName = None,
    answer_tokens: Annotated[int, typer.Option(min=1, help="The length of each answer.")] = 16,
) -> None:
    """Run a short agent session, and show its handoff and its resumed turns."""
    client = GatewayClient(url, api_key, ca_file=ca_file, server_name=server_name)
    table = Table(*_COLUMNS, box=None)
    messages: list[dict[str, Any]] = [{"role": "system", "content": "You are a coding agent."}]
    body = {
        "model": client.model()["id"],
        "messages": messages,
        "max_tokens": answer_tokens,
        "temperature": 0,
        "cache_salt": secrets.token_hex(8),  # so that the first turn is cold every time
        "chat_template_kwargs": {"thinking": False},
    }
    for action, content, route in _TURNS:
        messages.append({"role": "user", "content": content})
        started, headers = time.monotonic(), {"x-baton-route": route}
        response = client.send("POST", "/v1/chat/completions", json=body, headers=headers)
        seconds, answer, said = time.monotonic() - started, response.json(), response.headers
        messages.append(
            {"role": "assistant", "content": answer["choices"][0]["message"]["content"] or ""}
        )
        usage = answer["usage"]
        num_cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        place = "local" if said.get("x-baton-prefill") == said.get("x-baton-decode") else "handoff"
        path = f"resumed, {place}" if num_cached else place
        moved = f"{int(said.get('x-baton-moved-bytes', 0)) / 1e6:.1f} MB"
        cells = action, path, f"{usage['prompt_tokens']:,}", f"{num_cached:,}", moved
        table.add_row(*map(Text, (*cells, f"{seconds:.2f} s")))
    Console().print(table)
    print(
        "\nIn a handoff, a prefill worker computes the prompt and a decode worker pulls its state."
        "\nA resumed turn computes only what was added. Prompt and Reused count tokens."
        f"\nThese requests are on {client.url}/dashboard"
    )
