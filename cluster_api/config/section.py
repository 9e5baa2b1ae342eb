"""The base of every configuration section, and the value types that they share."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field


def _as_text(value: Any) -> Any:
    """YAML reads the 2 of `[--tensor-parallel-size, 2]` as a number."""
    return str(value) if type(value) in (int, float) else value


def _whole_size(value: Any) -> Any:
    """Pydantic stops reading at a character that it does not know, so 1,5GB would be one byte."""
    if isinstance(value, str) and not re.fullmatch(r"\s*\d*\.?\d+\s*[A-Za-z]*\s*", value):
        raise ValueError("expected a size such as 1.5GB or 512MiB")
    return value


Bytes = Annotated[ByteSize, BeforeValidator(_whole_size)]
Port = Annotated[int, Field(ge=1, le=65535)]
PortOrAny = Annotated[int, Field(ge=0, le=65535)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Address = Annotated[str, Field(pattern=r"^\S+:\d{1,5}$")]
Flags = list[Annotated[str, BeforeValidator(_as_text)]]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)
