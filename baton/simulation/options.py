"""The options that `baton simulate` and `baton plan` share."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from cluster_api.errors import UserError

MAX_WORKERS = 1000


def number(text: str, least: float = 0.0, most: float = math.inf, above: bool = False) -> Any:
    def check(parameter: typer.CallbackParam, value: float | None) -> float | None:
        if value is None:
            return None
        if not (least <= value <= most and value < math.inf) or (above and value == least):
            bounds = f"{'above' if above else 'at least'} {least:g}"
            bounds += f" and at most {most:g}" if most < math.inf else ""
            raise UserError(f"{parameter.opts[0]} must be {bounds}, not {value}")
        return value

    return typer.Option(help=text, callback=check)


Trace = Annotated[str, typer.Option(help="A trace's file, archive or folder, or 'synthetic'.")]
Sessions = Annotated[
    int | None, number("How many sessions. A trace with fewer is repeated, unshared.", 1, 100_000)
]
Turns = Annotated[int | None, number("Only each session's first turns.", 1)]
Scale = Annotated[float, number("Multiplies every prompt's and answer's length.", above=True)]
TimeScale = Annotated[float, number("Multiplies pauses and arrival times.", most=1000)]
MaxThink = Annotated[float, number("Caps each pause between turns.")]
Ramp = Annotated[
    float, number("Sessions without start times start evenly over this time.", most=86_400)
]
Concurrency = Annotated[int | None, number("The most sessions open at once.", 1)]
BlockTokens = Annotated[int, number("Tokens to a hash id in a Mooncake trace.", 1)]
FirstTokenTarget = Annotated[float, number("In seconds.", above=True)]
InterTokenTarget = Annotated[float, number("An answer's mean, in seconds.", above=True)]
HardwareFile = Annotated[
    Path | None, typer.Option("--hardware", help="Workers' speeds and sizes. By default, K3's.")
]
MeasuredUrl = Annotated[
    str | None, typer.Option("--url", help="Take speeds and sizes from this running cluster.")
]
