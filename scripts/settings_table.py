"""Rewrite the tables of docs/configuration.md from the configuration's own types and docstrings."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ByteSize
from pydantic_core import to_jsonable_python

from cluster_api.config import Config

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
MARK = "<!-- `make docs` writes everything below this line. -->\n"


def _default(value: Any) -> str:
    if isinstance(value, ByteSize):
        return f"`{value.human_readable().replace('.0', '')}`"
    return "" if value in (None, "", [], {}) else f"`{json.dumps(to_jsonable_python(value))}`"


def _tables(section: BaseModel, name: str) -> Iterator[str]:
    title = f"`{name}`" if name else "Top level"
    yield f"\n### {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n"
    inner = {key: value for key, value in section if isinstance(value, BaseModel)}
    for key, field in type(section).model_fields.items():
        if key not in inner:
            meaning = " ".join((field.description or "").split()).replace("|", r"\|")
            yield f"| `{key}` | {_default(getattr(section, key))} | {meaning} |\n"
    for key, value in inner.items():
        yield from _tables(value, f"{name}.{key}".lstrip("."))


def render() -> str:
    return PAGE.read_text().partition(MARK)[0] + MARK + "".join(_tables(Config(), ""))


if __name__ == "__main__":
    PAGE.write_text(render())
