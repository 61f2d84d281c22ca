"""Formats an experiment's results as Markdown, with 95% confidence intervals over seeds."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import stats

from experiments.design import Comparison

type ArmResult = dict[str, Any]  # "title", "rate", "validation" scores by rate, and the metrics of "seeds"

COLUMN_TITLES = {
    "greedy": "Greedy, %",
    "stopped": "Runs that the check stops",
    "sampled_tokens": "Sampled in training",
    "check_tokens": "Tokens of its checks",
    "training": "Mean training reward, %",
    "pass@1": "Pass@1, %",
    "pass@4": "Pass@4, %",
    "verified@1": "Verified Pass@1, %",
    "verified@4": "Verified Pass@4, %",
    "miracles": "Miracle Steps",
    "distance": "Pitfall error, sentences",
    "length": "Tokens",
    "padding": "Fillers",
}


def get_seed_values(result: ArmResult, column: str, phase: str = "after") -> Float[np.ndarray, " seeds"]:
    """Returns each seed's value of `column` "before" or "after" training, in the unit of its title."""
    scale = 100 if "%" in COLUMN_TITLES[column] else 1
    return np.array([seed[phase][column] for seed in result["seeds"]]) * scale


def compute_margin_of_error(values: Float[np.ndarray, "seeds *points"]) -> Float[np.ndarray, "*points"]:
    """Returns the half-width of the 95% Student's t interval for the mean over seeds."""
    return stats.t.ppf(0.975, len(values) - 1) * values.std(axis=0, ddof=1) / np.sqrt(len(values))


def format_results(results: Sequence[ArmResult], columns: Sequence[str]) -> str:
    """Returns the test results. Differences from the first arm are paired by seed, which fixes data order."""
    baseline, (main_column, *other_columns) = results[0], columns
    initial_cells = [
        f"{get_seed_values(baseline, column, 'before').mean():.1f}"
        if _has_column(baseline, column, "before")
        else ""
        for column in columns
    ]
    rows = [["Before RL", "", initial_cells[0], "", *initial_cells[1:]]]
    for result in results:
        differences = get_seed_values(result, main_column) - get_seed_values(baseline, main_column)
        difference_cell = "" if result is baseline else _format_estimate(differences, main_column, "+")
        cells = [
            _format_estimate(get_seed_values(result, column), column) if _has_column(result, column) else ""
            for column in columns
        ]
        rows.append([result["title"], f"{result['rate']:g}", cells[0], difference_cell, *cells[1:]])
    header = ["", "Learning rate", COLUMN_TITLES[main_column], f"Difference from {baseline['title']}"]
    return _format_table([*header, *map(COLUMN_TITLES.get, other_columns)], rows)


def format_comparisons(results: Sequence[ArmResult], comparisons: Sequence[Comparison]) -> str:
    """Returns each difference, paired by seed, or "" if there are no `comparisons`."""
    results_by_title = {result["title"]: result for result in results}
    rows = []
    for arm, other_arm, column in comparisons:
        values, other_values = (get_seed_values(results_by_title[a.title], column) for a in (arm, other_arm))
        label = f"{arm.title} minus {other_arm.title}"
        rows.append([label, COLUMN_TITLES[column], _format_estimate(values - other_values, column, "+")])
    return _format_table(["Comparison", "Metric", "Difference"], rows) if rows else ""


def format_tuning_results(results: Sequence[ArmResult]) -> str:
    """Returns the validation score of each learning rate, or "" if no arm was tuned."""
    if not (tuned_results := [result for result in results if result.get("validation")]):
        return ""
    all_scores = [{float(rate): score for rate, score in r["validation"].items()} for r in tuned_results]
    rates = sorted(set().union(*all_scores))
    rows = [
        [result["title"], *(f"{scores[rate]:.1%}" if rate in scores else "" for rate in rates)]
        for result, scores in zip(tuned_results, all_scores, strict=True)
    ]
    return _format_table(["Validation, by learning rate", *rates], rows)


def _has_column(result: ArmResult, column: str, phase: str = "after") -> bool:
    return all(column in seed[phase] for seed in result["seeds"])


def _format_estimate(values: Float[np.ndarray, " seeds"], column: str, sign: str = "") -> str:
    if column == "stopped":  # the values are steps, or 0
        counts = collections.Counter(sorted(values[values > 0].tolist()))
        return ", ".join(f"{count} at step {step}" for step, count in counts.items()) or "0"
    if column in ("sampled_tokens", "check_tokens"):
        return f"{round(values.mean(), -3):,.0f}" if values.any() else ""
    digit_count = 2 if column == "padding" else 1
    return f"{values.mean():{sign}.{digit_count}f} ± {compute_margin_of_error(values):.{digit_count}f}"


def _format_table(header: Sequence[Any], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
