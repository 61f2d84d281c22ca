"""The functions that run in the worker processes of `ExperimentRunner`."""

import contextlib
import json
import math
import multiprocessing
import os
import shutil
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cliff_jax.config import Config, apply_overrides, load_config
from cliff_jax.errors import UninformativeJudgeError, UserError
from cliff_jax.storage import Record, read_jsonl, write_json
from experiments.metrics import compute_run_metrics


class Run(NamedTuple):
    """The settings of one training run."""

    overrides: Mapping[str, Any]  # by dotted key
    token_budget: float | None = None  # it stops at the step whose total of sampled tokens is nearest to this


def initialize_worker(worker_indices: multiprocessing.Queue) -> None:
    """Pins this process to one CPU core, and makes it exit when its parent does."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.update(JAX_PLATFORMS="cpu", TRANSFORMERS_NO_ADVISORY_WARNINGS="1")
    # A run this small cannot saturate two cores, and XLA sizes its thread pool by the affinity mask.
    if sys.platform == "linux":
        allowed_cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {allowed_cores[worker_indices.get() % len(allowed_cores)]})


def train_and_measure(run: Run) -> dict[str, Any]:
    """Trains `run` and returns its metrics, which are cached beside `run.dir` for the same settings."""
    run_directory, settings = Path(run.overrides["run.dir"]), list(run)
    summary_path = run_directory.parent / f"{run_directory.name}.json"
    if summary_path.exists() and (summary := json.loads(summary_path.read_text()))["settings"] == settings:
        return summary["measures"]
    run_directory.parent.mkdir(parents=True, exist_ok=True)
    start_time = time.monotonic()
    with (
        (run_directory.parent / f"{run_directory.name}.log").open("a") as log,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
    ):
        try:
            stopped_step = _train_and_evaluate(load_config(None, run.overrides), run.token_budget)
        except UserError as error:
            raise UserError(f"{run_directory}: {error}") from None
    metrics = compute_run_metrics(run_directory, stopped_step)
    metrics["seconds"] = round(time.monotonic() - start_time)
    write_json(summary_path, {"settings": settings, "measures": metrics})
    if run.token_budget:  # an RL run's weights are not used again
        shutil.rmtree(run_directory / "checkpoints", ignore_errors=True)
    print(f"{run_directory.parent.name}/{run_directory.name} took {metrics['seconds']} s", file=sys.stderr)
    return metrics


def _train_and_evaluate(config: Config, token_budget: float | None) -> int:
    """Evaluates only the last step. Returns the step at which the judge check stopped the run, or 0."""
    from cliff_jax import Trainer

    metrics_path, stopped_step = Path(config.run.dir, "metrics.jsonl"), 0

    def is_budget_spent(metrics: Record) -> bool:
        token_count = sum(step["response_tokens"] for step in read_jsonl(metrics_path))
        return token_count + metrics["response_tokens"] / 2 > (token_budget or math.inf)

    try:
        callbacks = [is_budget_spent] if token_budget else []
        Trainer(apply_overrides(config, {"data.eval": []}), callbacks=callbacks).train()
    except UninformativeJudgeError as error:
        print(error)
        stopped_step = len(read_jsonl(metrics_path)) + 1
    if step_count := len(read_jsonl(metrics_path)):
        Trainer(apply_overrides(config, {"run.steps": step_count})).train()
    return stopped_step


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()
    os._exit(1)
