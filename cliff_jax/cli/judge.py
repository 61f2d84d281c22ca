"""The output of `cliff judge`."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from cliff_jax.config import Config, JudgeConfig
from cliff_jax.evaluate.judge import evaluate_judge
from cliff_jax.evaluate.judge_statistics import format_check_result

# Each metric's label, its format spec, and the Cliff paper's result for teachers of about 30B parameters.
_METRIC_ROWS = {
    "error_accuracy": ("Incorrect solutions: error located", ".1%", ""),
    "correct_accuracy": ("Sound solutions: no error reported", ".1%", ""),
    "f1": ("F1 of the two", ".1%", ""),
    "answer_accuracy": ("Final answer judged correctly", ".1%", "about 88%"),
    "mean_distance": ("Sentences from the labeled error", ".2f", "about 3"),
    "within_one": ("Within one sentence of it", ".1%", ""),
}
_FAILURE_LABELS = {"failures": "Failed calls, counted as misses", "unlabelled": "Excluded without a label"}
_OUTCOME_MESSAGES = {
    "informative": "The judge is informative",
    "uninformative": "The judge shows no information, so method=first_error would stop",
    "inconclusive": "The check is inconclusive; try a higher --limit, or easier problems",
}


def print_judge_evaluation(path: Path, config: JudgeConfig, limit: int | None, as_json: bool) -> None:
    """Calls `evaluate_judge`, and prints its report."""
    report = evaluate_judge(path, config, limit)
    print(json.dumps(report) if as_json else format_agreement(report))


def print_judge_check(config: Config, as_json: bool) -> None:
    """Calls `run_judge_check`, and prints its result."""
    from cliff_jax.evaluate.judge_check import run_judge_check  # only this form loads a policy

    result, usage = run_judge_check(config)
    if as_json:
        print(json.dumps(dataclasses.asdict(result) | usage))
    else:
        print(f"{_OUTCOME_MESSAGES[result.outcome]}.\n{format_check_result(result)}")
        print(_format_usage(usage))


def format_agreement(report: dict[str, Any]) -> str:
    """Returns the table of metrics, followed by the teacher's failures and usage."""
    lines = [
        f"{report['rows']} solutions: {report['wrong_rows']} incorrect, {report['sound_rows']} sound\n",
        f"{'':38}{'teacher':>8}   {'95% interval':18}Cliff paper, 30B teachers",
    ]
    for name, (label, format_spec, paper_result) in _METRIC_ROWS.items():
        value = "n/a" if report[name] is None else format(report[name], format_spec)
        interval = " to ".join(format(bound, format_spec) for bound in report["intervals"].get(name, ()))
        lines.append(f"{label:38}{value:>8}   {interval:18}{paper_result}".rstrip())
    lines.append("\nThe paper's results are from its own data, so they are only roughly comparable.")
    for key, label in _FAILURE_LABELS.items():
        if report.get(key):
            lines.append(f"{label}: {', '.join(f'{cause} {count}' for cause, count in report[key].items())}")
    if report["last_failure"]:
        lines.append(f"The last failure: {report['last_failure']}")
    lines.append(_format_usage(report))
    if report.get("labeller_cost"):
        lines.append(f"The labeller cost {report['labeller_cost']:.4g}")
    return "\n".join(lines)


def _format_usage(usage: dict[str, Any]) -> str:
    price_hint = "" if usage["cost"] else " (set teacher.input_price and teacher.output_price to count it)"
    return (
        f"{usage['calls']} calls and {usage['cache_hits']} cache hits; {usage['input_tokens']} tokens in "
        f"and {usage['output_tokens']} out; cost {usage['cost']:.4g}{price_hint}"
    )
