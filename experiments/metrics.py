"""Computes an experiment's metrics from a finished run directory. The keys are stored in docs/results/."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from cliff_jax.data.arithmetic import parse_question
from cliff_jax.storage import Record, read_jsonl
from cliff_jax.teacher.rules import judge_sentences
from cliff_jax.text.sentences import split_sentences
from experiments.task import FILLER

_CURVE_METRICS = ("verifier_reward", "response_length")


def compute_run_metrics(run_directory: Path, stopped_step: int) -> dict[str, Any]:
    """Returns the "held_out" metrics and, for an RL run, those of "training" and its "curves".

    `stopped_step` is the step at which the judge check stopped the run, or 0.
    """
    if stopped_step == 1:  # nothing was trained or evaluated
        return {"held_out": {}, "training": {"stopped": 1}, "curves": {}}
    held_out = _compute_held_out_metrics(run_directory, read_jsonl(run_directory / "eval.jsonl")[-1])
    steps = [
        {"verifier_reward": step.get("reward")} | step for step in read_jsonl(run_directory / "metrics.jsonl")
    ]
    if "epoch" in steps[0]:  # SFT
        return {"held_out": held_out}
    curves = {name: [round(step[name], 3) for step in steps] for name in _CURVE_METRICS}
    training = {
        "steps": len(steps),
        "sampled_tokens": sum(step["response_tokens"] for step in steps),
        "stopped": stopped_step,
        "check_tokens": sum(step.get("judge_check_tokens", 0) for step in steps),
        "training": statistics.mean(curves["verifier_reward"]),
    }
    if distances := list(_compute_pitfall_distances(run_directory)):
        training["distance"] = statistics.mean(distances)
    return {"held_out": held_out, "training": training, "curves": curves}


def _compute_pitfall_distances(run_directory: Path) -> Iterator[int]:
    """Yields the distance in sentences from each predicted Pitfall Step to the true one, every tenth step."""
    for path in sorted(run_directory.glob("rollouts/*.parquet"))[::10]:
        for row in pq.read_table(path, columns=["question", "text", "pitfall_sentence"]).to_pylist():
            if (predicted_index := row["pitfall_sentence"]) is not None:
                true_index = judge_sentences(
                    parse_question(row["question"]) or (), split_sentences(row["text"])[0]
                ).sentence
                if true_index is not None:
                    yield abs(predicted_index - true_index)


def _compute_held_out_metrics(run_directory: Path, record: Record) -> dict[str, float]:
    (summary,) = record["benchmarks"].values()
    metrics = {"greedy": summary["accuracy"]["value"]}
    for key, prefix in (("pass", "pass"), ("verified_pass", "verified")):
        metrics |= {f"{prefix}@{n}": estimate["value"] for n, estimate in summary.get(key, {}).items()}
    if "mean_tokens" in summary:
        paths = run_directory.glob(f"eval/step_{record['step']:06}-{record['settings']}/*/samples/*.jsonl")
        filler_counts = [row["text"].count(FILLER) for path in paths for row in read_jsonl(path)]
        metrics |= {"length": summary["mean_tokens"], "padding": statistics.mean(filler_counts)}
    if "failure_modes" in summary:
        metrics["miracles"] = summary["failure_modes"]["miracle_steps"]
    return metrics
