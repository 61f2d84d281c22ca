"""`method=first_error`: credits each sentence by the probability that it is, or precedes, the first error."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from cliff_jax.config import Config, FirstErrorConfig
from cliff_jax.config.algorithms import ALGORITHMS
from cliff_jax.credit.advantages import compute_advantages
from cliff_jax.credit.gae import PerToken
from cliff_jax.records import Rollout, RolloutGroup

_REFERENCE_SENTENCE_COUNT = 9  # up to this median length, the settings apply unscaled
_MAX_BLAME = 2.0  # of one sentence; a short response in a group of long ones would get far more

type PerSentence = Float[np.ndarray, " sentences"]


class JudgedResponse(NamedTuple):
    """What the rule reads of a rollout."""

    is_correct: bool
    sentence_count: int
    error_index: int | None = None  # None if it is correct or truncated, or no error was located
    prefix_count: int = 0  # the sentences that a branch did not sample


class SentenceCredit(NamedTuple):
    """One response's terms, by sentence. docs/methods.md has the formula."""

    credit: PerSentence  # the advantage without the GRPO term
    survival: PerSentence  # the probability that no error precedes the sentence; it scales the GRPO term


def compute_padding_share(group: Sequence[JudgedResponse], length_spread: float) -> float:
    """Returns the fraction of the variance in the group's lengths that is attributed to padding."""
    sentence_counts = np.array([response.sentence_count for response in group])
    padding_variance = max(1.0, length_spread * float(np.median(sentence_counts))) ** 2
    return padding_variance / max(padding_variance, float(sentence_counts.var()))


def compute_sentence_credit(
    group: Sequence[JudgedResponse], padding_share: float, config: FirstErrorConfig
) -> list[SentenceCredit]:
    """Credits sound sentences, blames those near each first error, and offsets the gain from padding."""
    trial_count = sum(
        max(1, (r.sentence_count if r.error_index is None else r.error_index + 1) - r.prefix_count)
        for r in group
    )
    hazard = sum(not response.is_correct for response in group) / trial_count
    median_count = float(np.median([response.sentence_count for response in group]))
    # A long response has more sentences whose credit is noise, so its one error must weigh more. The kernel
    # widens more slowly than that, so the peak blame grows, and with it the gain from padding.
    total_blame = max(1.0, median_count / _REFERENCE_SENTENCE_COUNT)
    half_life, length_weight = np.sqrt(total_blame) * np.array([config.half_life, config.length_weight])
    sentence_penalty = length_weight * hazard * padding_share
    terms = []
    for is_correct, sentence_count, error_index, _ in group:
        penalty = sentence_penalty * max(0.0, sentence_count - median_count)
        credit = max(config.credit - penalty, -config.credit)
        if error_index is None:
            survival = np.ones(sentence_count)
            terms.append(SentenceCredit(survival * (credit if is_correct else -config.credit), survival))
        else:
            probabilities = _compute_error_probabilities(sentence_count, error_index, half_life)
            survival = probabilities[::-1].cumsum()[::-1]
            blame = np.minimum(total_blame * probabilities, _MAX_BLAME)
            terms.append(SentenceCredit(credit * survival - blame, survival))
    return terms


def compute_first_error_advantages(group: RolloutGroup, config: Config) -> list[PerToken]:
    """A group that fell back to GRPO gets only its advantages. A rollout with no reward gets 0."""
    advantages = compute_advantages(group, 0.0, config.advantage)
    rewarded = {index: rollout for index, rollout in enumerate(group.rollouts) if rollout.reward is not None}
    if not (rewarded and ALGORITHMS[group.credit].uses_first_error_credit):
        return advantages
    token_counts = [_count_sentence_tokens(rollout) for rollout in rewarded.values()]
    responses = [
        JudgedResponse(
            bool(rollout.reward), len(counts), rollout.pitfall_sentence, int(np.argmax(counts > 0))
        )
        for rollout, counts in zip(rewarded.values(), token_counts, strict=True)
    ]
    padding_share = compute_padding_share(responses, config.first_error.length_spread)
    terms = compute_sentence_credit(responses, padding_share, config.first_error)
    for index, (credit, survival), counts in zip(rewarded, terms, token_counts, strict=True):
        token_credit = np.repeat(credit, counts)
        # A sentence's first token chooses between a step and padding. It keeps only as much of that
        # incentive as the length term offsets.
        token_credit[(counts.cumsum() - counts)[counts > 0]] *= padding_share
        grpo_term = config.first_error.grpo_weight * advantages[index]
        if config.first_error.survival_weighting:
            grpo_term = grpo_term * np.repeat(survival, counts)
        advantages[index] = (token_credit + grpo_term).astype(np.float32)
    return advantages


def _compute_error_probabilities(sentence_count: int, error_index: int, half_life: float) -> PerSentence:
    """The probability that each sentence is the first error, if the judge names `error_index`."""
    decay = 0.5 ** (1 / half_life) if half_life else 0.0
    weights = decay ** np.abs(np.arange(sentence_count) - error_index)
    return weights / weights.sum()


def _count_sentence_tokens(rollout: Rollout) -> Int[np.ndarray, " sentences"]:
    """Leading whitespace belongs to the first sentence, and the stop token to the last."""
    return np.diff([0, *rollout.sentence_starts[1:], rollout.token_count])
