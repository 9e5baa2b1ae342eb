"""Numbers between bounds, digit by digit."""

import math
from fractions import Fraction
from typing import Any

from gateway.k3.grammar.rules import Expression, Rules, either, literal, optional, sequence

# What fits in 64 bits, and so comes back from a client as the same integer.
_LEAST, _MOST = -(2**63), 2**64 - 1
_FLOAT_DIGITS = 15  # so many survive a round trip through a float
_MAX_RESIDUES, _MAX_PLACES = 128, 9
_FRACTION = '("." [0-9]+)?'
_ANY_NUMBER = f'"-"? ("0" | [1-9] [0-9]{{0,29}}) {_FRACTION} ([eE] [+\\-]? [0-9] [0-9]?)?'
_SMALL_POSITIVE = f'[1-9] {_FRACTION} "e-" "0"? [1-9] [0-9]?'
_LARGE_POSITIVE = f'[1-9] {_FRACTION} "e" "+"? [1-9] [0-9]?'
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")


def can_enforce_step(step: Fraction) -> bool:
    """Each remainder of `multipleOf` is a state, unless the last digits decide it."""
    scaled: Fraction = step * 10 ** _num_places(step)
    return scaled.denominator == 1 and (scaled <= _MAX_RESIDUES or 10**6 % scaled == 0)


def number(rules: Rules, schema: dict[str, Any], step: Fraction | None) -> Expression:
    """With a `step`, only its multiples, with no more decimals than it has."""
    if step is None and not any(name in schema for name in _BOUNDS):
        return rules.named(_ANY_NUMBER)
    low, high = _range_of(schema, is_whole=step is not None)
    if step is not None:
        return either(_multiples(rules, low, high, step, n) for n in range(_num_places(step) + 1))
    options = [_decimals(rules, max(low, Fraction(0)), high)]
    if low < 0:
        options.append(sequence('"-"', _decimals(rules, max(-high, Fraction(0)), -low)))
    if high >= 1 and all(schema.get(name, 0) <= 0 for name in _BOUNDS[:2]):
        options.append(_SMALL_POSITIVE)
    if low <= 1 and not any(name in schema for name in _BOUNDS[2:]):
        options.append(_LARGE_POSITIVE)
    return either(options)


def _num_places(step: Fraction) -> int:
    return next((n for n in range(_MAX_PLACES) if 10**n % step.denominator == 0), _MAX_PLACES)


def _multiples(
    rules: Rules, low: Fraction, high: Fraction, step: Fraction, places: int
) -> Expression:
    """With exactly `places` decimals: integers that have a point before their last digits."""
    least, most = math.ceil(low * 10**places), math.floor(high * 10**places)
    whole_step = (step * 10**places).numerator
    negative = _naturals(rules, max(-most, 1), -least, whole_step, places)
    positive = _naturals(rules, max(least, 0), most, whole_step, places)
    return either((positive, sequence('"-"', negative)))


def _range_of(schema: dict[str, Any], is_whole: bool) -> tuple[Fraction, Fraction]:
    """Both ends are included."""
    low, high = Fraction(_LEAST), Fraction(_MOST)
    for name in _BOUNDS:
        if name not in schema:
            continue
        bound, gap = Fraction(str(schema[name])), Fraction(0)
        if name.startswith("exclusive"):
            gap = Fraction(1, 10 ** (_FLOAT_DIGITS if is_whole else _num_decimals(abs(bound))))
        if name.endswith("inimum"):
            low = max(low, bound + gap)
        else:
            high = min(high, bound - gap)
    if low > _MOST and not any(name in schema for name in _BOUNDS[2:]):
        high = 1000 * low
    if high < _LEAST and not any(name in schema for name in _BOUNDS[:2]):
        low = 1000 * high
    return low, high


def _num_decimals(value: Fraction) -> int:
    return max(_FLOAT_DIGITS - len(str(math.floor(value))), 0)


def _decimals(rules: Rules, low: Fraction, high: Fraction) -> Expression:
    """Only the first and the last whole part limit the digits after the point."""
    if low > high:
        return None
    first, last = math.floor(low), math.floor(high)
    options = [sequence(_naturals(rules, first + 1, last - 1, 1), _FRACTION)]
    for whole in dict.fromkeys((first, last)):
        fractions = []
        for width in range(1, _num_decimals(Fraction(whole)) + 1):
            least, most = math.ceil((low - whole) * 10**width), (high - whole) * 10**width // 1
            fractions.append(_digits(rules, width, least, most, 1, 0))
        tail = sequence('"."', either(fractions))
        options.append(sequence(literal(str(whole)), optional(tail) if whole >= low else tail))
    return either(options)


def _naturals(rules: Rules, least: int, most: int, step: int, places: int = 0) -> Expression:
    options = []
    for width in range(places + 1, max(len(str(most)), places + 1) + 1):
        first = 10 ** (width - 1) if width > places + 1 else 0
        options.append(_digits(rules, width, max(least, first), most, step, 0, places))
    return either(options)


def _digits(
    rules: Rules, width: int, least: int, most: int, step: int, rest: int, places: int = 0
) -> Expression:
    """Exactly `width` digits, whose value is in the range and leaves `rest` of `step`."""
    least, most = max(least, 0), min(most, 10**width - 1)
    if least + (rest - least) % step > most:
        return None
    if width == 0:
        return '""'

    def build() -> Expression:
        unit, digits_before = 10 ** (width - 1), dict[Expression, str]()
        for digit in range(10):
            taken = digit * unit
            tail = _digits(
                rules, width - 1, least - taken, most - taken, step, (rest - taken) % step, places
            )
            digits_before[tail] = digits_before.get(tail, "") + str(digit)
        point = '"." ' if width == places else ""
        return either(sequence(f"{point}[{each}]", tail) for tail, each in digits_before.items())

    return rules.define(("digits", width, least, most, step, rest, places), build)
