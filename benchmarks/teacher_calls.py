"""Counts Cliff's teacher calls on GSM8K's example_model_solutions.jsonl: four rollouts per problem."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import workloads


def get_labelled_reward(response: str, row: dict[str, Any]) -> float:
    """A verifier that returns 0 if `row` labels `response` as incorrect, or else 1."""
    return float(
        response not in [sample["solution"] for sample in get_samples(row) if not sample["is_correct"]]
    )


def get_samples(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the row's model solutions, each with its label."""
    return [value for value in row.values() if isinstance(value, dict)]


def main(solutions_path: Path) -> None:
    """Counts the calls, and prints the totals."""
    # The imports are local, because each verifier worker also imports this file.
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import numpy as np
    from transformers import AutoTokenizer

    from cliff_jax.config import load_config
    from cliff_jax.model.loader import ModelLoader
    from cliff_jax.records import Completion, Problem
    from cliff_jax.rewards.manager import GroupRewardTask, RewardManager
    from cliff_jax.teacher.factory import create_teacher
    from cliff_jax.verifiers.pool import VerifierPool
    from tests.server import MockServer, extract_sentences

    os.environ.pop("TEACHER_API_KEY", None)
    rows, encode = workloads.read_jsonl(solutions_path), AutoTokenizer.from_pretrained(workloads.MODEL).encode
    with MockServer() as server, tempfile.TemporaryDirectory() as cache_directory:
        settings = server.get_overrides() | {
            "model.path": workloads.MODEL,
            "data.train": solutions_path,
            "teacher.cache": cache_directory,
        }
        config = load_config(None, ["rollout.samples=4", *workloads.format_overrides(settings)])
        tokenizer = ModelLoader(config.model, config.mesh).tokenizer
        teacher = create_teacher(config.teacher, config.mesh, [])
        with (
            VerifierPool(f"{__file__}:get_labelled_reward", config.verify) as pool,
            RewardManager(config, tokenizer, pool, teacher) as reward_manager,
        ):
            for row in rows:
                chat = [{"role": "user", "content": row["question"]}]
                problem = Problem(row["question"], chat, "", row, "")
                group = GroupRewardTask(reward_manager, problem, [], config.rollout.samples)
                for index, sample in enumerate(get_samples(row)):
                    token_ids = np.array([*encode(sample["solution"]), tokenizer.stop_ids[0]])
                    group.add_completion(index, Completion(token_ids, np.zeros(len(token_ids)), False))
                assert group.task.future.result().credit == "cliff"
        judge_call_count = sum(bool(extract_sentences(prompt)) for prompt in server.get_prompts())
        solution_count, rollout_count = len(server.get_prompts()) - judge_call_count, 4 * len(rows)
    print(f"{len(rows)} groups, {rollout_count} rollouts, {solution_count} solutions")
    reduction = rollout_count / judge_call_count
    print(f"{judge_call_count} judge calls: {reduction:.2f}x fewer than judging every rollout")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
