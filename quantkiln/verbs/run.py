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

Try `run recipe=dbrx_int8kv`. `quantkiln --help` has the other commands, and `run --hydra-help` Hydra's own flags.
Common keys: model.path, data.path, parallel.tp, evaluate.path, output. Recipes and presets:
"""


def main(arguments: list[str]) -> int:
    from hydra._internal.utils import get_args_parser

    parser = get_args_parser()
    parser.allow_abbrev, parser.prog = False, "run"
    overrides = [word for word in arguments if "=" in word and not word.startswith("-")]
    flags, unknown = parser.parse_known_args([word for word in arguments if word not in overrides])
    if unknown:
        parse([word for word in arguments if word not in ("-m", "--multirun")])
    sweeping = flags.multirun or "hydra.mode=MULTIRUN" in overrides
    chosen = parse([*overrides, *flags.overrides], sweeping)
    if flags.config_path or flags.config_name or flags.config_dir or flags.experimental_rerun:
        raise UserError(
            "That flag of Hydra's does not apply. Name a file as recipe=FILE; presets go in ./configs."
        )
    if flags.shell_completion:
        raise UserError(
            "Hydra's tab completion does not know recipes. `quantkiln list` and `--cfg job` show the names."
        )
    if flags.help and recipe_in(chosen, Library()):
        print_recipe_help(chosen)
        return 0
    if flags.help:  # Hydra's own takes seconds to list the groups
        say(USAGE)
        show_presets([])
        return 0
    if flags.hydra_help or flags.cfg or flags.info:
        return _ask_hydra(parser, flags, chosen)
    if not sweeping and not (composed := compose(chosen)).sweep:
        return int(bool(_run(composed.job).manifest.failures))
    return _sweep(chosen)


def _ask_hydra(parser: Any, flags: Any, overrides: Sequence[Override]) -> int:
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
    try:
        result = run_job(
            job, Progress(quiet=not Peers.from_environment().leads, warnings_are_results=True)
        )
    except BoundMissed as missed:
        result = missed.result
    _summarize(result)
    return result


def _summarize(outcome: Result) -> None:
    manifest = outcome.manifest
    if Peers.from_environment().leads:
        total, memory = (
            size(sum(file.size for file in manifest.files.values())),
            size(manifest.peak_memory),
        )
        what = f"{len(manifest.files)} files, {total}" if manifest.files else "the manifest"
        took = f"{what}, in {manifest.seconds:.1f} s with {memory} of memory"
        say(
            f"Wrote {outcome.output}: {took}."
            if outcome.is_fresh
            else f"{outcome.output} already holds this result."
        )
        files = sorted(manifest.files.items(), key=lambda item: -item[1].size)
        say(*(f"  {size(file.size):>8}  {name}" for name, file in files[:SHOWN_FILES]))
        if len(files) > SHOWN_FILES:
            say(f"  and {len(files) - SHOWN_FILES} more")
        say(*checkpoint_lines(manifest.checkpoints, manifest.warnings))
        if manifest.reused and outcome.is_fresh:
            say(
                "Reused from the cache: "
                + ", ".join(f"{kind} ({count})" for kind, count in manifest.reused.items())
            )
        print_scores(manifest.metrics)
        say(
            *(
                [f"Warnings: {len(manifest.warnings)}, above and in the manifest."]
                if manifest.warnings
                else []
            ),
            *(f"Next: {command}" for command in manifest.commands if not manifest.failures),
        )
        for failure in manifest.failures:
            print(f"Error: {failure}", file=sys.stderr)


def _sweep(overrides: Sequence[Override]) -> int:
    for_hydra = [each for each in overrides if each.key_or_group.startswith("hydra")]
    every = points([each for each in overrides if each not in for_hydra])
    progress, states = Progress(quiet=not Peers.from_environment().leads), {}
    ready: dict[int, _Ready] = {}

    def check(number: int, may_download: bool) -> None:
        try:  # all processes must go on to the same points
            ready[number] = Peers.from_environment().by_all(
                partial(_checked, every[number], may_download)
            )
        except UserError as error:
            progress.say(f"{every[number].name} is refused: {error}")
            states[number] = f"refused: {shorten(str(error), 160)}"
            ready.pop(number, None)

    for number in range(len(every)):
        check(number, may_download=False)
    # What the points share is known by the model's files, so those are fetched once all has been checked.
    for number in [
        number for number, point in ready.items() if point.wishes and point.is_preliminary
    ]:
        check(number, may_download=True)
    progress.say(f"Planned {len(every)} points, of which {len(ready)} can run.")
    if ready:
        jobs = in_company(
            [point.job for point in ready.values()], [point.wishes for point in ready.values()]
        )
        ended = _launch(jobs, overrides, for_hydra)
        states |= dict(zip(ready, ended, strict=True))
    if not progress.quiet:
        print_table(
            ["point", "state"], [(point.name, states[number]) for number, point in enumerate(every)]
        )
    return int(any(state not in ("done", "already done") for state in states.values()))


@dataclass(frozen=True)
class _Ready:
    """A point that can run."""

    job: Job
    wishes: Wishes  # what the other points can do for it
    is_preliminary: bool


def _checked(point: Point, may_download: bool) -> _Ready:
    """Whatever keeps it from running is raised as a UserError."""
    if isinstance(point.job, UserError):
        raise point.job
    try:
        plan = (
            checked_plan(point.job, Progress(quiet=True)) if may_download else make_plan(point.job)
        )
        plan.check_paths()
        is_done = not plan.is_preliminary and finished(plan)
    except Exception as error:
        raise UserError(explanation(error)) from error
    refuse(plan.session.report.blockers[:1])
    return _Ready(point.job, {} if is_done else plan.wishes(), plan.is_preliminary)


def _launch(
    jobs: list[Job], overrides: Sequence[Override], for_hydra: Sequence[Override]
) -> list[str]:
    """Through the launcher that Hydra is configured with. The jobs are composed already; it only passes numbers."""
    from hydra._internal.callbacks import Callbacks
    from hydra.core.plugins import Plugins
    from hydra.types import HydraContext, RunMode

    library = Library()
    fixed = [each for each in overrides if not each.is_sweep_override()]
    logs = Path(str(jobs[0].config["output"])).expanduser().parent / ".launcher"
    ours = [
        f"hydra.sweep.dir={quoted(logs)}",
        "hydra.sweep.subdir=.",
        "hydra/job_logging=none",
        "hydra/hydra_logging=none",
    ]
    with hydra_session() as hydra:
        words = words_for_hydra(for_hydra, library.register(recipe_in(fixed, library)))
        config = hydra.compose_config("config", [*ours, *words], RunMode.MULTIRUN)
        context = HydraContext(hydra.config_loader, Callbacks(config))
        task = partial(_run_point, jobs, os.getcwd())
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=context, task_function=task, config=config
        )
        results = launcher.launch(
            [[f"+point={number}"] for number in range(len(jobs))], initial_job_idx=0
        )
    if logs.is_dir() and not any(logs.iterdir()):
        logs.rmdir()
    return [result.return_value for result in results]


def _run_point(jobs: list[Job], folder: str, config: Any) -> str:
    os.chdir(folder)
    gc.collect()  # the point before has left its models, which refer to themselves
    reset_peak_memory()
    place = (
        f"Point {config.point + 1} of {len(jobs)}: {Path(jobs[config.point].config['output']).name}"
    )
    Progress(quiet=not Peers.from_environment().leads).say(place)
    try:
        outcome = _run(jobs[config.point])
    except Exception as error:
        Progress().say(f"Error: {explanation(error)}")
        return f"failed: {explanation(error)}"
    return (
        "failed its bound"
        if outcome.manifest.failures
        else "done"
        if outcome.is_fresh
        else "already done"
    )
