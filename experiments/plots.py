"""Plots an experiment's results: each seed's held-out score, and the training curves."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.design import Experiment
from experiments.tables import COLUMN_TITLES, ArmResult, compute_margin_of_error, get_seed_values

_CURVE_LABELS = {"verifier_reward": "Accuracy, in training", "response_length": "Tokens, in training"}


def save_plot(experiment: Experiment, results: Sequence[ArmResult], path: Path) -> None:
    """Writes an image with a panel for the first column, and one for each curve."""
    panel_count = 1 + len(experiment.curves)
    figure = Figure((max(7, 3.7 * panel_count), 3.4), layout="constrained")
    score_axes, *curve_axes = figure.subplots(1, panel_count, squeeze=False)[0]
    _plot_scores(score_axes, results, experiment.columns[0])
    for axes, metric in zip(curve_axes, experiment.curves, strict=True):
        _plot_curves(axes, results, metric)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def _plot_scores(axes: Axes, results: Sequence[ArmResult], column: str) -> None:
    """This panel's tick labels also serve as the legend of the other panels."""
    for index, result in enumerate(results):
        values = get_seed_values(result, column)
        axes.plot(values, np.full(len(values), index + 0.2), ".", color=f"C{index}", alpha=0.5)
        axes.errorbar(values.mean(), index, xerr=compute_margin_of_error(values), fmt="o", color=f"C{index}")
    axes.set_yticks(range(len(results)), [result["title"] for result in results])
    axes.set(xlabel=f"Held out: {COLUMN_TITLES[column]}", ylim=(len(results) - 0.4, -0.6))


def _plot_curves(axes: Axes, results: Sequence[ArmResult], metric: str) -> None:
    for index, result in enumerate(results):
        step_count = min(len(seed["curves"][metric]) for seed in result["seeds"])  # the budget ends a run
        curves = np.array([seed["curves"][metric][:step_count] for seed in result["seeds"]])
        steps = np.arange(step_count) + 1
        mean, margin = curves.mean(axis=0), compute_margin_of_error(curves)
        axes.plot(steps, mean, color=f"C{index}", linewidth=1.2)
        axes.fill_between(steps, mean - margin, mean + margin, color=f"C{index}", alpha=0.12, linewidth=0)
    axes.set(xlabel="Step", ylabel=_CURVE_LABELS[metric])
