"""The base of every configuration section, and the value types that they share."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _as_text(value: Any) -> Any:
    """YAML reads the 2 of `[--tensor-parallel-size, 2]` as a number."""
    return str(value) if type(value) in (int, float) else value


Port = Annotated[int, Field(ge=1, le=65535)]
PortOrAny = Annotated[int, Field(ge=0, le=65535)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Address = Annotated[str, Field(pattern=r"^\S+:\d{1,5}$")]
Flags = list[Annotated[str, BeforeValidator(_as_text)]]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)
