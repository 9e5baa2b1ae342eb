"""The table of `baton doctor --fabric`."""

from typing import Any

from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from cluster_api.logs import printable


def fabric_table(links: list[dict[str, Any]]) -> Table:
    table = Table(box=None)
    for name in ("from", "to", "transport", "size", "rate", "result"):
        table.add_column(name, overflow="fold")
    for link in links:
        size = rate = ""
        if not link["error"]:
            size, rate = decimal(link["moved_bytes"]), f"{decimal(link['bytes_per_second'])}/s"
        result = f"FAIL {link['error']}" if link["error"] else "ok"
        cells = link["source"], link["receiver"], link["transport"], size, rate, result
        table.add_row(*(Text(printable(cell)) for cell in cells))
    return table
