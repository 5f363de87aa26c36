"""Runs a job: plan it, pull its outputs into a staging folder, and commit them."""

from __future__ import annotations

import random
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.cache import LOCK, trim
from pipeline.devices import FailedTrial
from pipeline.digest import library_versions
from pipeline.errors import UserError, is_out_of_memory, listed, refuse, writing
from pipeline.estimates import Estimates
from pipeline.files import locked, write_atomically
from pipeline.graph import Job
from pipeline.lazy import torch
from pipeline.manifest import FORMAT_VERSION, PUBLIC, InputRecord, Manifest
from pipeline.own_code import Disk, stages_code
from pipeline.ownership import foreign_files
from pipeline.peers import Peers
from pipeline.plan import Plan, make_plan
from pipeline.precision import full_precision
from pipeline.progress import Progress
from pipeline.session import Session
from pipeline.system import peak_memory
from pipeline.writer import small_files, write_small_files, write_tensor_files


@dataclass(frozen=True)
class Outcome:
    folder: Path
    manifest: Manifest
    fresh: bool  # False if the folder already held this very result


def execute(job: Job, progress: Progress, confined: bool = False) -> Outcome:
    """Runs a job. If a GPU that `device=auto` chose fails its trial, the CPU takes over.

    `confined` leaves out the files that a stage asks for outside the output.
    """
    try:
        return _execute(job, progress, confined)
    except FailedTrial as failed:  # the trial comes before any work on the GPU
        device_was_named = job.config.get("device", "auto") != "auto"
        if device_was_named or Peers.from_environment().count > 1:
            raise
        warning = f"{failed.finding} So this run uses the CPU."
    progress.warn(warning)
    on_cpu = replace(job, config=job.config | {"device": "cpu"}, warnings=(*job.warnings, warning))
    return _execute(on_cpu, progress, confined)


def _execute(job: Job, progress: Progress, confined: bool) -> Outcome:
    started = time.monotonic()
    with seeded(job.config.get("seed")), full_precision(), ExitStack() as held:
        plan = Peers.from_environment().by_all(lambda: checked_plan(job, progress))
        session = plan.session
        peers = session.peers
        held.enter_context(peers.connected(session.device))
        held.enter_context(_explained())
        earlier = peers.by_leader(lambda: _claim(plan, held))
        is_fresh = earlier is None

        held.enter_context(session.cache.in_use)
        with progress.job():
            # `_decided` may plan again. Its new session shares our cache and output folder.
            manifest = earlier or _produce(_decided(plan), started)
        session.cache.in_use.close()

        if peers.leads and is_fresh and session.settings.cache.enabled and job.trims_cache:
            trim(session.cache.root, session.settings.cache.max_gb * 1e9)
        for warning in manifest.warnings:
            progress.warn(warning)
        if peers.leads and not confined:
            for path, content in session.outputs.beside.items():
                write_atomically(path, content)
        return Outcome(session.output.path, manifest, fresh=is_fresh)


def checked_plan(job: Job, progress: Progress) -> Plan:
    """Plans the job and checks it. What the plan stands on, such as a download, is done here."""
    plan = make_plan(job, progress)
    plan.check_paths()
    while plan.is_preliminary:  # everything else has been checked, so a download is worth its time
        if not check_vacant(plan):
            Estimates(plan).check_disk()
        decisions = plan.session.decisions
        for name, work in decisions.first.items():
            decisions.make(name, work)
        plan = make_plan(job, progress, decisions.made)
        plan.check_paths()
    refuse(plan.session.report.blockers)
    return plan


def check_vacant(plan: Plan) -> Manifest | None:
    """Refuses an output that holds anything but an earlier run's result.

    Returns that result's manifest, or None if the output is empty or may be overwritten.
    """
    output = plan.session.output
    if not output.occupied:
        return None
    if plan.session.settings.overwrite:
        if foreign := foreign_files(output.path, plan.job.checkpoint_files):
            raise UserError(
                f"{output.path} holds {listed(foreign, 'and', limit=4)}, "
                "which quantkiln did not write, and overwrite=true replaces only its own. "
                "Move that away, or choose another output."
            )
        return None
    with suppress(UserError):
        return Manifest.read(output.path)
    names = listed(sorted(path.name for path in output.path.iterdir()), "and", limit=4)
    raise UserError(
        f"{output.path} already holds {names}. "
        "Choose another output, or replace it with overwrite=true."
    )


def finished(plan: Plan) -> Manifest | None:
    """Returns the output's manifest, if the output is this very job's result and whole.

    Returns None if the job may write there. Any other content is refused.
    """
    path = plan.session.output.path
    earlier = check_vacant(plan)
    if earlier is None:
        return None
    if earlier.identity != plan.identity():
        what = "the result of another run"
    elif earlier.damage(path):
        what = "a damaged copy of this result"
    else:
        return earlier
    raise UserError(
        f"{path} already holds {what}. Choose another output, or replace it with overwrite=true."
    )


def _claim(plan: Plan, held: ExitStack) -> Manifest | None:
    """Locks the output and the cache and starts the log, all for as long as `held` is open.

    If the output already holds this job's result, it returns that manifest and goes no further.
    """
    session = plan.session
    held.enter_context(session.output.claimed())
    if manifest := finished(plan):
        return manifest
    Estimates(plan).check_disk()
    if session.settings.cache.enabled:
        held.enter_context(locked(session.cache.root / LOCK, shared=True))
    held.enter_context(_logged(session))
    return None


def _estimate_time(plan: Plan) -> None:
    """Gives the progress bar the plan's estimates.

    A job that only writes needs none, as the bar extrapolates from the bytes written so far.
    """
    progress = plan.session.progress
    if not progress.quiet and any(work.cost.seconds for work in plan.work):
        progress.pending = Estimates(plan).seconds
        progress.pending()  # probes the machine now, while no pass holds its memory


def _decided(plan: Plan) -> Plan:
    """Makes the plan's open decisions, and returns a plan that has none."""
    _estimate_time(plan)
    while plan.session.decisions.open:
        decisions = plan.session.decisions
        # Only the earliest is made, as a later one's work may have been planned on its guess.
        name = next(iter(decisions.open))
        decisions.make(name, decisions.open[name])
        plan = make_plan(plan.job, plan.session.progress, decisions.made, plan.session.cache)
        _estimate_time(plan)
    return plan


def _produce(plan: Plan, started: float) -> Manifest:
    """Does the plan's work, writes its files, and puts the output in its place."""
    session = plan.session
    input_files = []
    if session.peers.leads:  # only a file has a stamp, and a folder has none
        input_files = [path for path, source in session.inputs.declared.items() if source.stamp]

    # The inputs' digests, which the manifest needs, are computed alongside the work.
    with ThreadPoolExecutor(1) as background:
        digests = {path: background.submit(session.inputs.digest, path) for path in input_files}
        try:
            contents = small_files(session)
            reports = {name: work.result() for name, work in session.outputs.reports.items()}
            tensor_files = write_tensor_files(session)
            inputs = []
            for path, digest in digests.items():
                stage = session.inputs.declared[path].stage
                inputs.append(InputRecord(stage, str(path), path.stat().st_size, digest.result()))
        finally:
            background.shutdown(cancel_futures=True)

    def commit() -> Manifest:
        session.inputs.refuse_changes()
        notes = _notes(plan)
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            config=plan.job.config,
            identity=plan.identity(),
            inputs=inputs,
            libraries=library_versions(),
            machine=session.machine,
            files=tensor_files | write_small_files(session.output.staging, contents),
            working_dir=str(Path.cwd()),
            recipe_dir=str(plan.job.folder) if plan.job.folder else None,
            checkpoints=session.report.checkpoints,
            metrics=_metrics(reports),
            commands=list(map(str, session.report.commands)),
            warnings=list(map(str, session.report.warnings)),
            notes=notes,
            failures=session.report.failures,
            reused=dict(session.cache.reused),
            seconds=round(time.monotonic() - started, 2),
            peak_memory=peak_memory(),
        )
        manifest.write(session.output.staging)
        if check_vacant(plan):  # something may have been put there since the run began
            raise UserError(
                f"Another result was put into {session.output.path} during the run. "
                "Move it, and run again."
            )
        session.output.commit()
        return manifest

    return session.peers.by_leader(commit)


def _notes(plan: Plan) -> dict[str, Any]:
    """Returns the manifest's notes: the warnings' details, the public texts, the user's code."""
    notes: dict[str, Any] = dict(plan.session.report.details)
    notes[PUBLIC] = plan.for_the_public()
    if plan.job.folder:
        code = stages_code(plan.job.config, plan.job.folder, Disk())
        if code:
            notes["code"] = code
    return notes


def _metrics(reports: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Returns one stage's figures as they are, or those of several under the stages' names."""
    by_stage = {name: figures for name, figures in reports.items() if figures}
    if len(by_stage) == 1:
        return next(iter(by_stage.values()))
    return by_stage


@contextmanager
def seeded(seed: object) -> Iterator[None]:
    """Seeds the global generators for the stages, and gives the caller its state back after."""
    state = random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(str(seed))
            torch.default_generator.manual_seed(random.getrandbits(63))
            yield
    finally:
        random.setstate(state)


@contextmanager
def _logged(session: Session) -> Iterator[None]:
    """Keeps a log beside the output from the start, so that it outlives any failure.

    Success removes it.
    """
    progress = session.progress
    log = session.output.log
    progress.log = log
    progress.record("\n".join(["run started", *session.report.warnings]))
    try:
        yield
    except FailedTrial:  # its message is all that there is to know
        log.unlink(missing_ok=True)
        raise
    except BaseException as error:
        progress.record(traceback.format_exc())
        progress.say(
            f"The run stopped, and wrote nothing to {session.output.path}. Its log is {log}"
        )
        if isinstance(error, KeyboardInterrupt):
            progress.say(_what_is_kept(session))
        raise
    log.unlink(missing_ok=True)


def _what_is_kept(session: Session) -> str:
    """Tells a user who has interrupted a run what the next one will find."""
    if not session.settings.cache.enabled:
        return (
            "Nothing is kept, as cache.enabled is false. "
            "The same command starts from the beginning."
        )
    count = len(session.cache.kept)
    if not count:
        return "No costly work had been finished, so the same command starts from the beginning."
    return f"The cache keeps the finished work, in {count} parts. Run the same command to go on."


@contextmanager
def _explained() -> Iterator[None]:
    """Turns a full disk or a lack of memory into an error that names the remedy."""
    try:
        with writing():
            yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            "Out of memory. Lower memory.hidden_gb, data.seq_len, evaluate.seq_len or workers, "
            "or set evaluate.enabled=false; if one layer does not fit the GPU, use device=cpu."
        ) from error
