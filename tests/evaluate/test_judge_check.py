"""The label-free judge check, on a simulated policy whose success rates have a closed form."""

import collections
import json

import numpy as np
import pytest

from cliff_jax.errors import UninformativeJudgeError
from cliff_jax.evaluate.judge_check import compute_error_window
from cliff_jax.evaluate.judge_statistics import ProblemEvidence, WindowSample, evaluate_evidence
from cliff_jax.teacher import rules
from tests import simulated_policy
from tests.simulated_policy import ERROR_RATE, STEP_COUNT
from tests.support import invoke_cli, read_metrics, read_rollouts, run_training

UNINFORMATIVE_JUDGES = [{"teacher.miss": 1000}, {"teacher.shift": 1000}, {"teacher.shift": -1000}]


def run_check(settings):
    return json.loads(invoke_cli("judge", "--json", settings=settings))


def test_exact_judge_gets_the_closed_form_rates(simulated_settings):
    report, indices = run_check(simulated_settings), np.arange(STEP_COUNT)
    first_error_weights = (1 - ERROR_RATE) ** indices
    before_rates = (1 - ERROR_RATE) ** (STEP_COUNT - np.maximum(0, indices - 1))
    assert report["outcome"] == "informative" and report["problems"] == 64
    assert report["start_rate"] == pytest.approx((1 - ERROR_RATE) ** STEP_COUNT, abs=0.08)
    assert report["before_rate"] == pytest.approx(
        np.average(before_rates, weights=first_error_weights), abs=0.1
    )
    assert report["after_rate"] == 0 and report["interval"][0] < report["score"] < report["interval"][1]
    assert report["rollouts"] < report["calls"] <= report["rollouts"] + report["problems"]
    assert not simulated_settings["run.dir"].exists()


def test_command_prints_the_outcome_for_a_config_of_any_method(simulated_settings):
    settings = simulated_settings | {"method": "grpo", "rollout.resample": 1, "teacher.miss": 1}
    assert invoke_cli("judge", settings=settings).startswith("The judge is informative.\nIn ")
    assert "inconclusive" in invoke_cli("judge", "--limit", 4, settings=settings)


@pytest.mark.parametrize("judge", UNINFORMATIVE_JUDGES, ids=["random", "last", "first"])
def test_uninformative_judge_stops_training_before_the_first_update(simulated_settings, judge):
    with pytest.raises(UninformativeJudgeError, match=r"show no information.*step 1 was not trained"):
        run_training(simulated_settings | judge)
    assert not read_metrics(simulated_settings["run.dir"])
    assert len(read_metrics(run_training(simulated_settings | judge | {"judge_check.every": None}))) == 2


def test_judge_that_degrades_is_caught_at_the_next_check_and_earlier_steps_are_saved(
    simulated_settings, monkeypatch
):
    settings = simulated_settings | {"judge_check.every": 2}
    run = run_training(settings)
    assert [metrics.get("judge_check") for metrics in read_metrics(run)] == ["informative", None]
    assert {row["credit"] for row in read_rollouts(run)} == {"first_error"}
    monkeypatch.setattr(rules, "judge_sentences", lambda _, sentences: rules.Verdict(False, 0, ""))
    with pytest.raises(UninformativeJudgeError, match="step 3 was not trained"):
        run_training(settings | {"run.steps": 4})
    assert len(read_metrics(run)) == 2


def test_check_ends_early_as_inconclusive_if_the_policy_never_succeeds(simulated_settings, monkeypatch):
    monkeypatch.setattr(simulated_policy, "ERROR_RATE", 1)
    report = run_check(simulated_settings)
    assert (report["outcome"], report["score"], report["problems"]) == ("inconclusive", None, 256)


@pytest.mark.parametrize(
    ("sentence_count", "error_index", "expected"),
    [(4, 2, range(2, 3)), (9, 0, range(2)), (9, 4, range(3, 6)), (100, 98, range(94, 100))],
)
def test_window_grows_with_the_response_and_stays_inside_it(sentence_count, error_index, expected):
    assert compute_error_window(sentence_count, error_index) == expected


def test_score_of_known_rates():
    evidence = [ProblemEvidence([WindowSample(0.25, reward, 0.0, 0, 0.5)]) for reward in (0, 1) * 20]
    share = (0.25**0.5 - 0.25) / (1 - 0.25)
    assert evaluate_evidence(evidence, 0.35).score == pytest.approx(
        (0.5 - share * 0.25) / ((1 - share) * 0.25)
    )


def simulate_problem(generator, success_rate, name_sentence):
    """Returns the evidence of four rollouts of nine sentences, with equally likely errors."""
    sound_rate, windows = success_rate ** (1 / 9), []
    error_indices = generator.geometric(1 - sound_rate, 4) - 1
    for error_index in error_indices[error_indices < 9]:
        window = compute_error_window(9, name_sentence(generator, error_index))
        bounds = np.array([window.start, window.stop])
        rewards = (bounds <= error_index) & (generator.random(2) < sound_rate ** (9 - bounds))
        windows.append(WindowSample(np.sum(error_indices >= 9) / 3, *rewards, *bounds / 9))
    return ProblemEvidence(windows)


JUDGES = {
    "exact": lambda generator, index: index,
    "within 3": lambda generator, index: generator.integers(max(0, index - 3), min(9, index + 4)),
    "random": lambda generator, index: generator.integers(9),
    "last": lambda generator, index: 8,
    "third from last": lambda generator, index: 6,
}


@pytest.mark.parametrize("success_rate", [0.15, 0.8])
@pytest.mark.parametrize("judge", JUDGES)
def test_sequential_decisions_are_rarely_wrong(judge, success_rate):
    generator, outcomes = np.random.default_rng(0), collections.Counter()
    for _ in range(20):
        evidence, outcome = [], "inconclusive"
        while outcome == "inconclusive" and len(evidence) < 2048:
            round_size = min(max(16, len(evidence)), 256)
            evidence += [simulate_problem(generator, success_rate, JUDGES[judge]) for _ in range(round_size)]
            outcome = evaluate_evidence(evidence, 0.35).outcome
        outcomes[outcome] += 1
    assert outcomes["informative" if judge in ("exact", "within 3") else "uninformative"] >= 18
