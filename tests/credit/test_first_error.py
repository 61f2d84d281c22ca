"""The first_error rule against a worked example, and its expected gradients on a simulated policy."""

import dataclasses
import functools

import numpy as np
import pytest
from scipy import stats

from cliff_jax.config import load_config
from cliff_jax.credit.branches import split_group
from cliff_jax.credit.first_error import compute_first_error_advantages
from cliff_jax.records import BranchPoint, Completion, Rollout, RolloutGroup, Verdict
from tests.support import make_problem


def make_rollout(reward, sentence_count, error_index=None, sentence_length=1):
    length = sentence_count * sentence_length
    return Rollout(
        Completion(np.arange(length), np.zeros(length), False),
        "",
        reward,
        verdict=None if error_index is None else Verdict(False, error_index, ""),
        sentence_starts=tuple(range(0, length, sentence_length)),
    )


def make_group(*rollouts, credit="first_error"):
    return RolloutGroup(make_problem(), [7], list(rollouts), credit)


def make_config(**settings):
    overrides = {f"first_error.{name}": value for name, value in settings.items()}
    return load_config(None, {"method": "first_error", "model.path": "-", **overrides})


def assert_advantages(group, expected_rows, **settings):
    rows = compute_first_error_advantages(group, make_config(**settings))
    for row, expected in zip(rows, expected_rows, strict=True):
        np.testing.assert_allclose(row, expected, atol=1e-4, strict=False)
        assert len(row) == len(expected)


EXAMPLE = make_group(make_rollout(1, 4), make_rollout(1, 6), make_rollout(0, 4, 1), make_rollout(0, 4, 3))


def test_worked_example_without_survival_weighting():
    failed_rows = [0.0278, -0.3056, -0.3056, -0.3056], [0.1833, 0.0833, -0.1167, -0.5167]
    assert_advantages(EXAMPLE, [[0.75] * 4, [0.25] * 6, *failed_rows], survival_weighting=False)


def test_worked_example_with_default_settings():
    # (0.5 - 0.25) * survival - blame, where the blames are (2, 4, 2, 1) / 9 and (1, 2, 4, 8) / 15.
    failed_rows = np.array([1, -9, -5, -3]) / 36, np.array([11, 6, -4, -24]) / 60
    assert_advantages(EXAMPLE, [[0.75] * 4, [0.25] * 6, *failed_rows])


def test_settings_select_one_hot_blame_with_no_other_term():
    expected = [[0.2] * 4, [0.2] * 6, [0.2, -0.8, 0, 0], [0.2, 0.2, 0.2, -0.8]]
    assert_advantages(EXAMPLE, expected, credit=0.2, half_life=0, grpo_weight=0, length_weight=0)


def test_group_with_no_correct_rollout_has_signal_and_an_unlocated_failure_is_penalized():
    group = make_group(make_rollout(0, 2, 1, sentence_length=2), make_rollout(0, 2))
    assert_advantages(group, [[0.5, 0.5, -0.5, -0.5], [-0.5, -0.5]], half_life=0)


def test_rollout_without_reward_gets_zero_and_changes_no_other():
    group = dataclasses.replace(EXAMPLE, rollouts=[make_rollout(None, 50), *EXAMPLE.rollouts])
    assert_advantages(group, [[0] * 50, *compute_first_error_advantages(EXAMPLE, make_config())])


def test_group_that_fell_back_gets_plain_grpo():
    group = dataclasses.replace(EXAMPLE, credit="grpo")
    assert_advantages(group, [[1] * 4, [1] * 6, [-1] * 4, [-1] * 4])


def test_response_without_sentences_is_credited_as_one():
    blank = dataclasses.replace(make_rollout(0, 1), sentence_starts=())
    assert_advantages(make_group(blank, make_rollout(1, 1)), [[-0.75], [0.75]])


@pytest.mark.parametrize(("sentence_count", "half_life"), [(4, 1), (9, 1), (36, 2), (81, 3)])
def test_total_blame_grows_with_the_length_and_its_half_life_with_the_root(sentence_count, half_life):
    group = make_group(*[make_rollout(0, sentence_count, 1)] * 2)
    blame = -compute_first_error_advantages(group, make_config(credit=0))[0]
    assert blame.sum() == pytest.approx(half_life**2) and blame[1 + half_life] == pytest.approx(blame[1] / 2)


def test_blame_of_a_short_response_among_long_ones_is_bounded():
    group = make_group(make_rollout(0, 1, 0), *[make_rollout(0, 100, 50)] * 2)
    assert compute_first_error_advantages(group, make_config(length_spread=1))[0] == [0.5 - 2]


def test_long_correct_response_outranks_short_failures_where_lengths_vary_severalfold():
    group = make_group(*[make_rollout(0, 4, 1, 3)] * 5, *[make_rollout(1, 17, None, 3)] * 3)

    def get_first_token_advantages(**settings):
        rows = compute_first_error_advantages(group, make_config(**settings))
        return rows[0][0], rows[-1][0]

    short_failure, long_success = get_first_token_advantages()
    assert long_success > short_failure + 0.4
    short_failure, long_success = get_first_token_advantages(length_spread=100)
    assert long_success < short_failure


def test_branches_are_credited_alone_and_blame_in_their_prefix_is_dropped():
    branches = make_rollout(1, 4, None, 2), make_rollout(0, 4, 0, 2), make_rollout(0, 4, 2, 2)
    group = make_group(make_rollout(0, 4, 1, 2), make_rollout(0, 4, 0, 2), *branches)
    _, part = split_group(dataclasses.replace(group, branch_point=BranchPoint(2, 0, 2, "first_error")))
    assert part.prompt_ids == [7, 0, 1]
    assert [rollout.completion.token_ids.tolist() for rollout in part.rollouts] == [[2, 3, 4, 5, 6, 7]] * 3
    expected = [[0.5] * 6, [0] * 6, [0.5, 0.5, -0.5, -0.5, 0, 0]]
    assert_advantages(part, expected, half_life=0, grpo_weight=0)


@functools.cache
def simulate_groups(step_count, length_sigma, judge_radius):
    """Returns groups, each with its tokens' score functions for the logits of a filler and of an error.

    A sentence has two tokens: the first chooses a filler or a step, and the second whether a step is wrong.
    A response needs a log-normal number of steps, and about 30% of responses have no error.
    """
    generator, groups, filler_rate, error_rate = np.random.default_rng(0), [], 0.1, 1.2 / step_count
    for _ in range(800):
        rollouts, scores = [], []
        for _ in range(8):
            required_count = max(1, round(step_count * generator.lognormal(0, length_sigma)))
            is_filler = generator.random(2 * required_count + 20) < filler_rate
            is_filler = is_filler[: np.flatnonzero(~is_filler)[required_count - 1] + 1]
            is_error = ~is_filler & (generator.random(len(is_filler)) < error_rate)
            named_index = is_error.argmax() + generator.integers(-judge_radius, judge_radius + 1)
            error_index = int(np.clip(named_index, 0, len(is_error) - 1)) if is_error.any() else None
            rollouts.append(make_rollout(float(error_index is None), len(is_error), error_index, 2))
            scores.append(np.stack([is_filler - filler_rate, ~is_filler * (is_error - error_rate)], 1))
        groups.append((make_group(*rollouts), np.concatenate(scores)))
    return groups


def measure_gradients(groups, config):
    """Returns the gradient against errors per unit of noise, and the t value of the gradient for fillers.

    The noise is that of tokens that do not affect the reward, so it is the norm of the advantages.
    """
    samples = []
    for group, scores in groups:
        advantages = np.concatenate(compute_first_error_advantages(group, config)).reshape(-1, 2)
        samples.append([*(advantages * scores).sum(0), np.square(advantages[:, 1]).sum()])
    filler_gradients, error_gradients, squared_norms = np.transpose(samples)
    signal_to_noise = -error_gradients.mean() / np.sqrt(squared_norms.mean())
    return signal_to_noise, stats.ttest_1samp(filler_gradients, 0).statistic


@pytest.mark.parametrize(
    ("step_count", "length_sigma", "judge_radius", "min_ratio"),
    [(8, 0, 0, 1.3), (90, 0, 0, 2), (90, 0, 3, 2), (90, 0, 10, 1.5), (90, 0.5, 3, 2)],
)
def test_rule_has_more_signal_than_grpo_and_does_not_reward_padding(
    step_count, length_sigma, judge_radius, min_ratio
):
    groups = simulate_groups(step_count, length_sigma, judge_radius)
    signal_to_noise, filler_t_value = measure_gradients(groups, make_config())
    grpo_groups = [(dataclasses.replace(group, credit="grpo"), scores) for group, scores in groups]
    assert signal_to_noise > min_ratio * measure_gradients(grpo_groups, make_config())[0]
    assert filler_t_value < 2


@pytest.mark.parametrize("step_count", [8, 90])
def test_rule_rewards_padding_without_its_length_term(step_count):
    assert measure_gradients(simulate_groups(step_count, 0, 0), make_config(length_weight=0))[1] > 3
