"""Decides from continuations of failed rollouts whether a judge is informative.

Along a failed response, the policy's chance of success falls from its rate at the start to 0. An exact judge
puts that fall in a small window around the sentence that it names, which is a score of about 1. A random
judge's window gets only the share of the fall that is usual at its position, which is a score of 0.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

_MIN_PROBLEM_COUNT = 8  # in any test
_SIGNIFICANCE_LEVEL = 0.002  # one-sided; it is low because a run repeats the tests many times

type PerProblem = Float[np.ndarray, " problems"]


class WindowSample(NamedTuple):
    """One failed rollout's continuations from each side of the window."""

    start_rate: float  # the success rate of the problem's other rollouts
    before_reward: float
    after_reward: float
    window_start: float  # as a fraction of the sentences
    window_stop: float


class ProblemEvidence(NamedTuple):
    """One problem's continuations, which are one observation in each test."""

    windows: Sequence[WindowSample]
    prefix_gain: float | None = None  # a long sound prefix's success rate minus the start rate, if it has one


@dataclasses.dataclass(frozen=True)
class CheckResult:
    """A check's outcome. The estimates are None if there were too few successes or located errors."""

    outcome: Literal["informative", "uninformative", "inconclusive"]
    problems: int
    rollouts: int  # failed ones that were continued
    score: float | None = None
    interval: tuple[float, float] | None = None  # 95%, of the score
    start_rate: float | None = None
    before_rate: float | None = None
    after_rate: float | None = None
    prefix_gain: float | None = None
    sampled_tokens: int = 0


def evaluate_evidence(evidence: Sequence[ProblemEvidence], min_score: float) -> CheckResult:
    """Estimates the score, and decides the outcome by t-tests."""
    windows = [problem.windows for problem in evidence if problem.windows]
    result = CheckResult("inconclusive", len(evidence), sum(map(len, windows)))
    if len(windows) < _MIN_PROBLEM_COUNT:
        return result
    start, before, after, window_start, window_stop = np.concatenate(windows, dtype=float).T
    start_rate, before_rate, after_rate = (float(rates.mean()) for rates in (start, before, after))
    result = replace(result, start_rate=start_rate, before_rate=before_rate, after_rate=after_rate)
    # If errors are equally likely in every sentence, a failed response has lost this share of its chance of
    # success within the window. At a low success rate, most of the loss is near the end.
    rate = float(np.clip(start_rate, 0.01, 0.99))
    share = (rate ** (1 - window_stop) - rate ** (1 - window_start)) / (1 - rate)
    problem_indices = np.repeat(np.arange(len(windows)), list(map(len, windows)))
    excess_drop = np.bincount(problem_indices, before - after - share * start)
    ideal_excess = np.bincount(problem_indices, (1 - share) * start)
    if ideal_excess.any():
        score = float(excess_drop.sum() / ideal_excess.sum())
        margin = _compute_margin(excess_drop - score * ideal_excess, 0.025) / float(ideal_excess.mean())
        result = replace(result, score=score, interval=(score - margin, score + margin))
    prefix_gains = np.array([problem.prefix_gain for problem in evidence if problem.prefix_gain is not None])
    if len(prefix_gains):
        result = replace(result, prefix_gain=float(prefix_gains.mean()))
    # On average, no prefix of a failed rollout is better than a new start, unless the judge knows that it is
    # sound. For a policy that rarely succeeds, this test needs far fewer samples than the score's.
    if _is_positive(prefix_gains) or _is_positive(excess_drop):
        return replace(result, outcome="informative")
    if result.interval and result.interval[0] <= 0 and _is_positive(min_score * ideal_excess - excess_drop):
        return replace(result, outcome="uninformative")
    return result


def format_check_result(result: CheckResult) -> str:
    """Returns the evidence for `result.outcome`, as sentences."""
    if result.start_rate is None:
        return f"Too few of {result.problems} problems had a failed rollout with a located error."
    sentences = [
        f"In {result.rollouts} failed rollouts, continuations succeeded {result.start_rate:.1%} of the time "
        f"from the start, {result.before_rate:.1%} from just before the named sentence, and "
        f"{result.after_rate:.1%} from just after it."
    ]
    if result.interval:
        low, high = result.interval
        sentences.append(
            f"The score is {result.score:.2f} (95% interval {low:.2f} to {high:.2f}; a random judge gets 0)."
        )
    if result.prefix_gain is not None:
        sentences.append(
            f"Long sound prefixes change the success rate by {100 * result.prefix_gain:+.1f} points."
        )
    return " ".join(sentences)


def _compute_margin(values: PerProblem, significance_level: float) -> float:
    """The one-sided margin of error of the mean."""
    quantile = special.stdtrit(len(values) - 1, 1 - significance_level)
    return float(quantile * values.std(ddof=1) / math.sqrt(len(values)))


def _is_positive(values: PerProblem) -> bool:
    return len(values) >= _MIN_PROBLEM_COUNT and values.mean() > _compute_margin(values, _SIGNIFICANCE_LEVEL)
