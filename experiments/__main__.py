"""`python -m experiments NAME...`"""

import json
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import click

from cliff_jax.errors import UserError
from experiments import plots, tables
from experiments.design import EXPERIMENTS
from experiments.runner import ExperimentRunner

_DIRECTORY_TYPE = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.argument("names", nargs=-1, required=True, type=click.Choice([*EXPERIMENTS, "all"]))
@click.option(
    "--dir",
    "runs_directory",
    type=_DIRECTORY_TYPE,
    default="runs/experiments",
    show_default=True,
    help="The parent of the run directories.",
)
@click.option(
    "--to",
    "output_directory",
    type=_DIRECTORY_TYPE,
    help="Where each experiment's JSON and plot are written.  [default: --dir]",
)
@click.option(
    "--workers",
    "worker_count",
    type=click.IntRange(1),
    help="The number of parallel runs.  [default: as cores and memory allow]",
)
def main(
    names: tuple[str, ...], runs_directory: Path, output_directory: Path | None, worker_count: int | None
) -> None:
    """Runs the comparisons of docs/results.md. The same command resumes after an interruption."""
    output_directory = output_directory or runs_directory
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        with ExperimentRunner(runs_directory, worker_count) as runner:
            names = tuple(EXPERIMENTS) if "all" in names else names
            all_results = runner.run_experiments([EXPERIMENTS[name] for name in names])
            for name, results in zip(names, all_results, strict=True):
                _write_results(name, results, output_directory)
    except (UserError, OSError) as error:
        raise click.ClickException(str(error)) from None
    except BrokenProcessPool:
        raise click.ClickException("a worker was killed; if memory ran out, lower --workers") from None


def _write_results(name: str, results: list[tables.ArmResult], output_directory: Path) -> None:
    experiment, plot_path = EXPERIMENTS[name], output_directory / f"{name}.png"
    (output_directory / f"{name}.json").write_text(json.dumps(results) + "\n")
    plots.save_plot(experiment, results, plot_path)
    paragraphs = (
        experiment.title,
        tables.format_results(results, experiment.columns),
        tables.format_comparisons(results, experiment.comparisons),
        tables.format_tuning_results(results),
        f"See {plot_path}",
    )
    click.echo("\n\n".join(filter(None, paragraphs)) + "\n")


if __name__ == "__main__":
    main()
