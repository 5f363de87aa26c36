"""`run`: one recipe, or a sweep."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Any

from hydra.core.override_parser.types import Override
from rich.filesize import decimal as size

from pipeline.errors import UserError, refuse
from pipeline.executor import checked_plan, finished
from pipeline.graph import Job
from pipeline.peers import Peers
from pipeline.plan import make_plan
from pipeline.progress import Progress
from pipeline.system import reset_peak_memory
from pipeline.work import Wishes
from quantkiln.api import run_job
from quantkiln.cli import explanation
from quantkiln.compose.hydra_session import hydra_session
from quantkiln.compose.job import compose, recipe_in, words_for_hydra
from quantkiln.compose.library import Library
from quantkiln.compose.overrides import parse, quoted
from quantkiln.compose.sweeps import Point, in_company, points
from quantkiln.results import BoundMissed, Result
from quantkiln.showing.checkpoints import checkpoint_lines
from quantkiln.showing.recipe_help import print_recipe_help
from quantkiln.showing.scores import print_scores
from quantkiln.showing.terminal import print_table, say
from quantkiln.verbs.list import main as show_presets

SHOWN_FILES = 12
USAGE = """\
usage: run recipe=NAME [KEY=VALUE ...]     Runs a recipe.
       run -m recipe=NAME KEY=A,B ...      Sweeps.
       run recipe=NAME --help              Shows what a recipe is for, and its main keys.
       run recipe=NAME --cfg job           Prints all the keys of a recipe.

Try `run recipe=dbrx_int8kv`. `quantkiln --help` has the other commands, \
and `run --hydra-help` Hydra's own flags.
Common keys: model.path, data.path, parallel.tp, evaluate.path, output. Recipes and presets:
"""


def main(arguments: list[str]) -> int:
    from hydra._internal.utils import get_args_parser

    parser = get_args_parser()
    parser.allow_abbrev = False
    parser.prog = "run"
    # KEY=VALUE words are taken out first, as argparse may reject those on the far side of a flag.
    settings = [word for word in arguments if "=" in word and not word.startswith("-")]
    flags, unknown = parser.parse_known_args([word for word in arguments if word not in settings])
    if unknown:  # `parse` refuses each flag, and says what to write in its place
        parse([word for word in arguments if word not in ("-m", "--multirun")])
    sweeping = flags.multirun or "hydra.mode=MULTIRUN" in settings
    overrides = parse([*settings, *flags.overrides], sweeping)
    _refuse_unsupported(flags)

    if flags.help and recipe_in(overrides, Library()):
        print_recipe_help(overrides)
        return 0
    if flags.help:  # Hydra's own takes seconds to list the groups
        say(USAGE)
        show_presets([])
        return 0
    if flags.hydra_help or flags.cfg or flags.info:
        return _ask_hydra(parser, flags, overrides)
    if sweeping:
        return _sweep(overrides)
    composed = compose(overrides)
    if composed.sweep:  # the recipe declares a sweep of its own, which needs no -m
        return _sweep(overrides)
    result = _run(composed.job)
    return int(bool(result.manifest.failures))


def _refuse_unsupported(flags: Any) -> None:
    if flags.config_path or flags.config_name or flags.config_dir or flags.experimental_rerun:
        raise UserError(
            "That flag of Hydra's does not apply. "
            "Name a file as recipe=FILE; presets go in ./configs."
        )
    if flags.shell_completion:
        raise UserError(
            "Hydra's tab completion does not know recipes. "
            "`quantkiln list` and `--cfg job` show the names."
        )


def _ask_hydra(parser: Any, flags: Any, overrides: Sequence[Override]) -> int:
    """Has Hydra itself answer --hydra-help, --cfg or --info."""
    library = Library()
    if recipe := recipe_in(overrides, library):
        compose(overrides)  # for its limits and messages
    with hydra_session() as hydra:
        flags.overrides = words_for_hydra(overrides, library.register(recipe, everything=True))
        if flags.hydra_help:
            flags.overrides = []  # it is composed without our config, which alone has these keys
            hydra.hydra_help("config", parser, flags)
        elif flags.cfg:
            hydra.show_cfg("config", flags.overrides, flags.cfg, flags.package, flags.resolve)
        else:
            hydra.show_info(flags.info, "config", flags.overrides)
    return 0


def _run(job: Job) -> Result:
    """Runs a job, also one that misses its bound. Of several processes, only the leader prints."""
    leads = Peers.from_environment().leads
    try:
        result = run_job(job, Progress(quiet=not leads, warnings_are_results=True))
    except BoundMissed as missed:
        result = missed.result
    if leads:
        _summarize(result)
    return result


def _summarize(result: Result) -> None:
    manifest = result.manifest
    say(_headline(result))
    largest_first = sorted(manifest.files.items(), key=lambda item: -item[1].size)
    for name, file in largest_first[:SHOWN_FILES]:
        say(f"  {size(file.size):>8}  {name}")
    if len(largest_first) > SHOWN_FILES:
        say(f"  and {len(largest_first) - SHOWN_FILES} more")
    say(*checkpoint_lines(manifest.checkpoints, manifest.warnings))
    if manifest.reused and result.is_fresh:
        reused = ", ".join(f"{kind} ({count})" for kind, count in manifest.reused.items())
        say(f"Reused from the cache: {reused}")
    print_scores(manifest.metrics)
    if manifest.warnings:
        say(f"Warnings: {len(manifest.warnings)}, above and in the manifest.")
    if not manifest.failures:
        for command in manifest.commands:
            say(f"Next: {command}")
    for failure in manifest.failures:
        print(f"Error: {failure}", file=sys.stderr)


def _headline(result: Result) -> str:
    if not result.is_fresh:
        return f"{result.output} already holds this result."
    manifest = result.manifest
    written = "the manifest"
    if manifest.files:
        total = sum(file.size for file in manifest.files.values())
        written = f"{len(manifest.files)} files, {size(total)}"
    cost = f"in {manifest.seconds:.1f} s with {size(manifest.peak_memory)} of memory"
    return f"Wrote {result.output}: {written}, {cost}."


def _sweep(overrides: Sequence[Override]) -> int:
    """Plans all points, runs those that can run, prints their states, and returns the exit code."""
    for_hydra = [override for override in overrides if override.key_or_group.startswith("hydra")]
    all_points = points([override for override in overrides if override not in for_hydra])
    progress = Progress(quiet=not Peers.from_environment().leads)
    ready, states = _check_points(all_points, progress)
    progress.say(f"Planned {len(all_points)} points, of which {len(ready)} can run.")
    if ready:
        jobs = [point.job for point in ready.values()]
        wishes = [point.wishes for point in ready.values()]
        final_states = _launch(in_company(jobs, wishes), overrides, for_hydra)
        states.update(zip(ready, final_states, strict=True))
    if not progress.quiet:
        rows = [(point.name, states[number]) for number, point in enumerate(all_points)]
        print_table(["point", "state"], rows)
    all_succeeded = all(state in ("done", "already done") for state in states.values())
    return 0 if all_succeeded else 1


def _check_points(
    all_points: Sequence[Point], progress: Progress
) -> tuple[dict[int, _Ready], dict[int, str]]:
    """Returns the points that can run, and the states of those that are refused, by index."""
    ready: dict[int, _Ready] = {}
    refused: dict[int, str] = {}

    def check(number: int, may_download: bool) -> None:
        point = all_points[number]
        try:  # all processes must go on to the same points
            ready[number] = Peers.from_environment().by_all(partial(_checked, point, may_download))
        except UserError as error:
            progress.say(f"{point.name} is refused: {error}")
            refused[number] = f"refused: {shorten(str(error), 160)}"
            ready.pop(number, None)  # it may have passed the first check

    for number in range(len(all_points)):
        check(number, may_download=False)
    # Points share work by its key, which depends on the model's files. So a point that has wishes
    # is planned again if its plan was preliminary, as it is before a download. That comes second,
    # so that every point is checked before anything is fetched.
    for number, planned in list(ready.items()):
        if planned.wishes and planned.is_preliminary:
            check(number, may_download=True)
    return ready, refused


@dataclass(frozen=True)
class _Ready:
    """A point that can run."""

    job: Job
    wishes: Wishes  # what the other points can do for it
    is_preliminary: bool


def _checked(point: Point, may_download: bool) -> _Ready:
    """Plans a point. Whatever keeps it from running is raised as a UserError."""
    if isinstance(point.job, UserError):
        raise point.job
    try:
        if may_download:
            plan = checked_plan(point.job, Progress(quiet=True))
        else:
            plan = make_plan(point.job)
        plan.check_paths()
        is_done = not plan.is_preliminary and finished(plan)
    except Exception as error:
        raise UserError(explanation(error)) from error
    refuse(plan.session.report.blockers[:1])
    wishes = {} if is_done else plan.wishes()
    return _Ready(point.job, wishes, plan.is_preliminary)


def _launch(
    jobs: list[Job], overrides: Sequence[Override], for_hydra: Sequence[Override]
) -> list[str]:
    """Runs the jobs through the launcher that Hydra is configured with, and returns their states.

    The jobs are composed already, so the launcher only passes their numbers.
    """
    from hydra._internal.callbacks import Callbacks
    from hydra.core.plugins import Plugins
    from hydra.types import HydraContext, RunMode

    library = Library()
    fixed = [override for override in overrides if not override.is_sweep_override()]
    logs = Path(str(jobs[0].config["output"])).expanduser().parent / ".launcher"
    ours = [
        f"hydra.sweep.dir={quoted(logs)}",
        "hydra.sweep.subdir=.",
        "hydra/job_logging=none",
        "hydra/hydra_logging=none",
    ]
    with hydra_session() as hydra:
        recipe_name = library.register(recipe_in(fixed, library))
        words = words_for_hydra(for_hydra, recipe_name)
        config = hydra.compose_config("config", [*ours, *words], RunMode.MULTIRUN)
        context = HydraContext(hydra.config_loader, Callbacks(config))
        task = partial(_run_point, jobs, os.getcwd())
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=context, task_function=task, config=config
        )
        words_by_job = [[f"+point={number}"] for number in range(len(jobs))]
        results = launcher.launch(words_by_job, initial_job_idx=0)
    if logs.is_dir() and not any(logs.iterdir()):
        logs.rmdir()
    return [result.return_value for result in results]


def _run_point(jobs: list[Job], folder: str, config: Any) -> str:
    """Runs the job whose number the launcher has put into `config`, and returns its state."""
    os.chdir(folder)
    gc.collect()  # the point before has left its models, which refer to themselves
    reset_peak_memory()
    job = jobs[config.point]
    heading = f"Point {config.point + 1} of {len(jobs)}: {Path(job.config['output']).name}"
    Progress(quiet=not Peers.from_environment().leads).say(heading)
    try:
        result = _run(job)
    except Exception as error:
        Progress().say(f"Error: {explanation(error)}")
        return f"failed: {explanation(error)}"
    if result.manifest.failures:
        return "failed its bound"
    return "done" if result.is_fresh else "already done"
