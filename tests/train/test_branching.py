"""Complete runs with `rollout.branches`."""

import itertools

import numpy as np
import pytest
import torch

from cliff_jax import Trainer, load_config
from cliff_jax.errors import UserError
from tests.simulated_policy import ERROR_RATE, STEP_COUNT
from tests.support import (
    assert_same_run,
    compute_torch_loss,
    format_overrides,
    load_torch_model,
    read_metrics,
    read_rollouts,
    run_training,
)


def read_groups(run):
    groups = itertools.groupby(read_rollouts(run), lambda row: (row["step"], row["group"]))
    return [list(rows) for _, rows in groups]


@pytest.fixture
def branch_settings(cliff_settings, monkeypatch):
    """The random model rarely ends a sentence, so every fifth character starts one."""

    def split_evenly(text, is_code):
        starts = list(range(0, len(text), 5))
        return [text[start : start + 5] for start in starts], starts

    monkeypatch.setattr("cliff_jax.rewards.judge.split_sentences", split_evenly)
    return cliff_settings | {"rollout.samples": 6, "rollout.branches": 3, "judge_check.max_problems": 4}


@pytest.mark.parametrize("method", ["grpo", "first_error"])
def test_pytorch_replays_the_run_with_each_prefix_as_prompt(make_tiny_model, branch_settings, method):
    sgd_settings = {"optim.name": "sgd", "optim.lr": 0.5, "optim.clip_norm": None, "run.export": True}
    run = run_training(branch_settings | sgd_settings | {"method": method, "rollout.prompts": 10})
    model, rows = load_torch_model(make_tiny_model()), read_rollouts(run)
    assert any(row["branch_token"] and any(row["advantages"]) for row in rows)
    torch_optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for metrics in read_metrics(run):
        rollouts = [
            [
                row["prompt_ids"] + row["token_ids"][: row["branch_token"] or 0],
                *(row[column][row["branch_token"] :] for column in ("token_ids", "logprobs", "advantages")),
            ]
            for row in rows
            if row["step"] == metrics["step"]
        ]
        assert metrics["response_tokens"] == sum(len(rollout[1]) for rollout in rollouts)
        assert metrics["logprob_gap"] < 1e-5
        torch_optimizer.zero_grad()
        compute_torch_loss(model, model, rollouts).backward()
        torch_optimizer.step()
    exported = load_torch_model(run / "export-2")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "first_error", "judge_check.every": 2},
        {"method": "cliff", "rollout.staleness": 1, "cliff.rescue": True},
        {"method": "grpo", "rollout.resample": 1, "optim.mini_batches": 2},
        {"method": "cliff_rubric"},
        {"method": "grpo_teacher"},
    ],
    ids=lambda changes: changes["method"],
)
def test_resume_equals_uninterrupted_run(branch_settings, tmp_path, changes):
    settings = branch_settings | changes | {"run.steps": 3}
    expected = run_training(settings | {"run.dir": tmp_path / "uninterrupted", "judge_check.every": None})
    run_training(settings | {"run.steps": 1})
    assert_same_run(run_training(settings), expected)
    assert any(row["branch_token"] for row in read_rollouts(expected))


def test_branches_start_before_the_first_error_and_each_part_is_normalized_alone(simulated_settings):
    changes = {"method": "grpo", "rollout.prompts": 40, "rollout.samples": 7, "rollout.branches": 4}
    run = run_training(simulated_settings | changes | {"run.steps": 1})
    (metrics,), groups, expected_rates = read_metrics(run), read_groups(run), []
    for rows in groups:
        fresh_rows, branches = rows[:3], rows[3:]
        parent = next((row for row in fresh_rows if not row["reward"]), None)
        assert [row["sample"] for row in rows] == list(range(7))
        assert [row for row in rows if row["pitfall_sentence"] is not None] == [parent] * bool(parent)
        prefix_length = parent["pitfall_token"] if parent else 0
        for row in branches:
            assert (row["branch_parent"], row["branch_token"]) == (parent and parent["sample"], prefix_length)
            assert not parent or row["token_ids"][:prefix_length] == parent["token_ids"][:prefix_length]
        for part, start in ((fresh_rows, 0), (branches, prefix_length)):
            rewards = np.array([row["reward"] for row in part])
            for row, advantage in zip(part, (rewards - rewards.mean()) / (rewards.std() or 1), strict=True):
                expected = [0] * start + [advantage] * (len(row["token_ids"]) - start)
                np.testing.assert_allclose(row["advantages"], expected, atol=1e-5)
        expected_rates.append(
            (1 - ERROR_RATE) ** (STEP_COUNT - (parent["pitfall_sentence"] if parent else 0))
        )
    assert metrics["branch_reward"] == pytest.approx(np.mean(expected_rates), abs=0.1)
    assert metrics["reward"] == np.mean([row["reward"] for rows in groups for row in rows[:3]])
    assert metrics["groups_branched"] == metrics["judged"] > 30


def test_cliff_cuts_a_branch_at_its_own_error_and_centres_it_without_the_prefix(simulated_settings):
    changes = {"method": "cliff", "rollout.prompts": 12, "rollout.samples": 8, "rollout.branches": 4}
    parts = [rows[4:] for rows in read_groups(run_training(simulated_settings | changes | {"run.steps": 1}))]
    mixed_parts = [part for part in parts if len({row["reward"] for row in part}) == 2]
    assert len(mixed_parts) > 5
    for part in mixed_parts:
        assert sum(sum(row["advantages"]) for row in part) == pytest.approx(0, abs=1e-3)
        for row in (row for row in part if not row["reward"]):
            assert np.argmin(row["advantages"]) == row["pitfall_token"] >= row["branch_token"]


def test_credit_fn_receives_each_part_as_a_group(simulated_settings):
    sizes = []

    def record_size(group):
        sizes.append(len(group.rollouts))
        return [1.0] * len(group.rollouts)

    settings = simulated_settings | {"method": "grpo", "rollout.samples": 5, "rollout.branches": 2}
    result = Trainer(load_config(None, format_overrides(settings)), credit_fn=record_size).train()
    assert sizes == [3, 2] * 4
    for row in read_rollouts(result.run_directory):
        assert sum(row["advantages"]) == len(row["token_ids"]) - (row["branch_token"] or 0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("rollout.branches=1", "at least 2 branches and 2 other rollouts"),
        ("rollout.branches=7", "rollout.branches=7 of rollout.samples=8"),
        ("rollout.branches=4 method=rubric", "needs a judge and a group baseline"),
        ("rollout.branches=4 method=sft", "needs a judge and a group baseline"),
        ("rollout.branches=4 method=grpo estimator=ppo", "needs a judge and a group baseline"),
        ("method=first_error rollout.resample=1", "gives every group advantages"),
        ("method=first_error estimator=ppo", "needs one reward per rollout"),
    ],
)
def test_inconsistent_settings_are_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config("quickstart", overrides.split())
