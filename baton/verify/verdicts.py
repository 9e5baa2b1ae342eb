"""Judging cases: against a fixed tolerance, or against the noise that their controls measure."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

from baton.verify.cases import PULL_FAILED, STATE_PROMPT_TOKENS, Case, CaseResult, PathResult

RunCases = Callable[[Sequence[Case]], list[CaseResult]]

# Less noise than this is a few flipped roundings, and no guide to the next run's.
_MIN_NOISE = 0.03
# One case may be this many times the noise. Beyond it, two other prompts of its length decide.
_CASE_MULTIPLE = 2.0
# State probes are judged together. They run in rounds until the result is clear either way, or the
# rounds are spent and the final multiple decides.
_PROBES_PER_ROUND = 6
_MAX_ROUNDS = 4
_CLEAR_MULTIPLE = 1.08
_FINAL_MULTIPLE = 1.2


@dataclass(frozen=True)
class Check:
    path: str
    num_prompt_tokens: int
    num_cached_tokens: int
    num_equal_tokens: int
    max_logprob_error: float
    rms_logprob_error: float
    limit: float
    """On the largest error with a fixed tolerance, and otherwise on the RMS error."""
    problem: str
    """Empty if it passed."""
    num_state_probes: int = 0
    """How many it sums up. 0 for a case at a block edge."""


@dataclass(frozen=True)
class Verdict:
    checks: list[Check]
    tolerance: float
    noise: dict[str, float]
    """By kind of prompt. Empty with a fixed tolerance."""
    results: list[CaseResult]


def judge_by_tolerance(run: RunCases, lengths: Sequence[int], tolerance: float) -> Verdict:
    results = run([Case(length) for length in lengths])
    paths = [path for result in results for path in result.paths]
    checks = [_check(path, path.difference.max_error, tolerance) for path in paths]
    return Verdict(checks, tolerance, {}, results)


def judge_by_noise(run: RunCases, lengths: Sequence[int]) -> Verdict:
    edges = run([Case(length) for length in lengths])
    noise = _typical(result.noise for result in edges if result.noise)
    limit = _CASE_MULTIPLE * max(noise, _MIN_NOISE)
    suspects = [r.case for r in edges if any(check.problem for check in _check_case(r, limit))]
    retries = run([replace(case, seed=seed) for case in suspects for seed in (1, 2)])
    checks = []
    for length in lengths:
        tries = [_check_case(r, limit) for r in edges + retries if r.case.length == length]
        checks += [_majority(same_path) for same_path in zip(*tries, strict=True)]

    probes: list[CaseResult] = []
    length = min(STATE_PROMPT_TOKENS, max(lengths))
    for _ in range(_MAX_ROUNDS):
        seeds = range(len(probes), len(probes) + _PROBES_PER_ROUND)
        probes += run([Case(length, seed, is_state_probe=True) for seed in seeds])
        probe_noise = _typical(result.noise for result in probes if result.noise)
        unit = _typical(max(result.noise, _MIN_NOISE) for result in probes)
        by_path = zip(*(result.paths for result in probes), strict=True)
        summed = [_check_probes(paths, _FINAL_MULTIPLE * unit) for paths in by_path]
        worst = max(check.rms_logprob_error for check in summed)
        if not _CLEAR_MULTIPLE * unit < worst <= _CASE_MULTIPLE * unit:
            break
    noises = {"random": noise, "state_probe": probe_noise}
    return Verdict(checks + summed, limit, noises, edges + retries + probes)


def _typical(errors: Iterable[float]) -> float:
    """The geometric mean, which one flipped expert hardly moves. 0 of nothing."""
    finite = [error for error in errors if error < float("inf")]
    return geometric_mean(finite) if finite else 0.0


def _check(path: PathResult, error: float, limit: float) -> Check:
    difference = path.difference
    problem = "" if error <= limit else f"its logprobs are off by {error:.2g}"
    return Check(
        path.path,
        path.num_prompt_tokens,
        path.num_cached_tokens,
        difference.num_equal_tokens,
        difference.max_error,
        difference.rms_error,
        limit,
        problem or path.fault,
    )


def _check_case(result: CaseResult, limit: float) -> list[Check]:
    """A prompt that is noisier than the others gets more room, up to as much again."""
    limit = min(max(limit, _CASE_MULTIPLE * result.noise), 2 * limit)
    return [_check(path, path.difference.rms_error, limit) for path in result.paths]


def _is_beyond_doubt(check: Check) -> bool:
    """Neither rounding nor an eviction under load explains these."""
    return check.problem == PULL_FAILED or check.rms_logprob_error == float("inf")


def _majority(tries: Sequence[Check]) -> Check:
    ranked = sorted(tries, key=lambda check: (bool(check.problem), check.rms_logprob_error))
    return next(filter(_is_beyond_doubt, tries), ranked[len(ranked) // 2])


def _check_probes(paths: Sequence[PathResult], limit: float) -> Check:
    """A path is held to the control, as the cold answer is, so both errors hold the same rounding
    and damage adds to it. Against the cold answer, damage with no rounding could pass for noise."""
    errors = [path.difference.rms_error for path in paths]
    error = _typical(max(path.control_error, _MIN_NOISE) for path in paths) if any(errors) else 0.0
    usual = _majority([_check(path, 0.0, limit) for path in paths])
    problem = "" if error <= limit else f"its logprobs are typically off by {error:.2g}"
    if float("inf") in errors:
        problem = "an answer held NaN, or was cut short"
    return replace(
        usual,
        max_logprob_error=max(path.difference.max_error for path in paths),
        rms_logprob_error=error,
        problem=problem or usual.problem,
        num_state_probes=len(paths),
    )
