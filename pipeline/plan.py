"""Planning: run every stage, pull nothing, and check what they declared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline import system
from pipeline.cache import CACHED_NAME_LENGTH, Cache
from pipeline.context import Context
from pipeline.decisions import DECIDED, Decided, Decisions
from pipeline.digest import digest_of, library_versions
from pipeline.entry import Entry, upstream
from pipeline.errors import UserError, refuse
from pipeline.files import PARTIAL_NAME_LENGTH
from pipeline.graph import Job, Node, build
from pipeline.peers import Peers
from pipeline.progress import Progress
from pipeline.ranks import Rank
from pipeline.session import Session
from pipeline.store import Store, merge
from pipeline.text import Text, public_form
from pipeline.work import Lazy, Wishes, Work, wishes_of


@dataclass(frozen=True, eq=False)
class _Step:
    """One run of one stage, and the store that it left."""

    ctx: Context
    store: Store
    history: tuple[_Step, ...]  # every step before it, in running order


@dataclass
class Plan:
    job: Job
    session: Session
    contexts: list[Context]

    @cached_property
    def nodes(self) -> list[Lazy]:
        session = self.session
        entries = (
            entry
            for file in session.outputs.tensor_files.values()
            for entry in file.tensors.values()
        )
        pieces = [piece for entry in entries for piece in entry.pieces()]
        later = [content for content in session.outputs.files.values() if isinstance(content, Work)]
        return upstream(
            [*pieces, *later, *session.outputs.reports.values(), *session.decisions.open.values()]
        )

    @cached_property
    def work(self) -> list[Work[Any]]:
        return [node for node in self.nodes if isinstance(node, Work)]

    def wishes(self) -> Wishes:
        """What other jobs' work could do for this one. A guess is not worth that, and it takes a cache."""
        session = self.session
        is_settled = not session.report.guesses or self.is_preliminary
        return wishes_of(self.work) if session.settings.cache.enabled and is_settled else {}

    @property
    def is_preliminary(self) -> bool:
        """Whether a stage has planned without what a run does first, such as fetching files."""
        return bool(self.session.decisions.first)

    def output_bytes(self) -> int:
        return sum(file.nbytes for file in self.session.outputs.tensor_files.values())

    def identity(self) -> str:
        return digest_of([ctx.identity() for ctx in self.contexts], library_versions())

    def for_the_public(self) -> dict[str, list[str]]:
        """The forms of the run's texts that may be published, and the values in its config that may not."""
        report, settings = self.session.report, self.job.config
        own = settings["output"], (settings.get("cache") or {}).get("dir")
        places = {
            *(value for ctx in self.contexts for value in ctx.node.places),
            *map(str, filter(None, own)),
        }
        remote = {name for ctx in self.contexts for name in ctx.remote}
        return {
            "warnings": [str(public_form(warning)) for warning in report.warnings],
            "commands": [
                command.public for command in report.commands if isinstance(command, Text)
            ],
            "unpublished": report.private_details,
            "places": sorted(places - remote),
        }

    def check_paths(self) -> None:
        session = self.session
        session.output.check(
            session.inputs.declared,
            [*self.job.files, Path.cwd(), session.settings.cache.root.absolute()],
        )
        if limit := system.longest_path():
            self._refuse_longer_paths(limit)

    def _refuse_longer_paths(self, limit: int) -> None:
        session, outputs = self.session, self.session.outputs
        longest_name = max(map(len, (*outputs.files, *outputs.tensor_files)), default=0)
        needs = [("output", session.output.staging, longest_name + PARTIAL_NAME_LENGTH)]
        if self.work:
            key = "cache.dir" if session.settings.cache.enabled else "output"
            needs.append((key, session.cache.root.absolute(), CACHED_NAME_LENGTH))
        for key, folder, inner in needs:
            if (excess := len(str(folder)) + 1 + inner - limit) > 0:
                raise UserError(
                    f"Files in {folder} would have paths of more than {limit} characters, which this system refuses. "
                    f"Shorten {key} by {excess}, or turn on Windows' setting LongPathsEnabled."
                )


def make_plan(
    job: Job,
    progress: Progress | None = None,
    decided: Mapping[str, Any] | None = None,
    cache: Cache | None = None,
) -> Plan:
    """`decided` has the decisions that this run has made so far, and `cache` is the one that it has begun to use."""
    settings, nodes = build(job)
    peers = Peers.from_environment()
    refused_guesses: dict[str, int] = {}
    refusals: dict[int, UserError] = {}  # by the number of stages that had been planned
    while True:
        # Warnings wait until it is known which plan holds.
        decisions = Decisions(dict(decided or {}), refused_guesses)
        session = Session(settings, peers, Progress(quiet=True), job.config, job.wishes, decisions)
        if cache:
            session.cache = cache
        steps: dict[str, dict[Rank | None, _Step]] = {}
        try:
            for node in nodes:
                steps[node.name] = _run(node, session, [steps[need] for need in node.needs])
            break
        except UserError as error:
            refusals.setdefault(len(steps), error)
        before = (
            past
            for need in node.needs
            for step in steps[need].values()
            for past in (*step.history, step)
        )
        guessing = [
            step.ctx.node.name
            for step in before
            if step.ctx.node.name in decisions.with_further_guesses
        ]
        if not guessing:
            raise refusals[max(refusals)]  # of the plan that came furthest
        refused_guesses[guessing[-1]] = refused_guesses.get(guessing[-1], 0) + 1
    session.progress = progress or session.progress
    for warning in session.report.warnings:
        session.progress.warn(warning)
    every = [step for runs in steps.values() for step in runs.values()]
    _refuse_lost_work(every)
    _note_later_changes(every, session)
    plan = Plan(job, session, [step.ctx for step in every])
    used = {*plan.work, *upstream(work for works in decisions.works.values() for work in works)}
    for warning in (
        *job.warnings,
        *(text for work, text in session.report.unless_used if work not in used),
    ):
        every[0].ctx.warn(warning)
    return plan


def _refuse_lost_work(steps: Sequence[_Step]) -> None:
    useful = {
        past.ctx.node.name
        for step in steps
        if step.ctx.has_output
        for past in (*step.history, step)
    }
    if not useful:
        raise UserError(
            "The recipe writes nothing. Add an export stage, or set evaluate.enabled=true."
        )
    refuse(
        f"stages.{step.ctx.node.name} changes tensors that no output uses. Name it in the needs of a later stage."
        for step in steps
        if step.ctx.node.name not in useful and step.store != step.ctx.received
    )


def _note_later_changes(steps: Sequence[_Step], session: Session) -> None:
    """A stage that splits the tensors among ranks leaves the model as it is, and so does one that only adds some."""
    reporting = [step for step in steps if step.ctx.node.name in session.outputs.reports]
    covered = {past for step in reporting for past in step.history}
    changing = [
        step
        for step in (steps if reporting else ())
        if step not in covered
        and (step.ctx.rank is None or any(need.rank is not None for need in step.ctx.needs))
        and any(step.store.get(name) is not entry for name, entry in step.ctx.received.items())
    ]
    for step in reporting:
        names = (
            later.ctx.node.name for later in changing if set(step.history) <= set(later.history)
        )
        step.ctx.changed_later += dict.fromkeys(names)


def _run(
    node: Node, session: Session, needs: Sequence[dict[Rank | None, _Step]]
) -> dict[Rank | None, _Step]:
    def start(rank: Rank | None) -> _Step:
        before = [runs.get(rank) or runs[None] for runs in needs]
        store = _incoming(before)
        ctx = Context(session, node, [step.ctx for step in before], dict(store), rank)
        for path in node.paths:
            for file in (path, *system.listing(path, "**/*")):
                ctx.input(file)
        history = tuple(dict.fromkeys(past for step in before for past in (*step.history, step)))
        return _Step(ctx, store, history)

    splits = {tuple(runs) for runs in needs if None not in runs}
    if len(splits) > 1:
        raise UserError(
            f"stages.{node.name} needs branches with different ranks. Give each branch its own stage."
        )
    ranks: Sequence[Rank | None] = splits.pop() if splits else ()
    if not ranks and hasattr(node.stage, "ranks"):
        whole = start(None)
        ranks = node.stage.ranks(whole.store, whole.ctx)
    steps = {rank: start(rank) for rank in ranks or [None]}
    for step in steps.values():
        node.stage.run(step.store, step.ctx)
        if strays := [name for name, entry in step.store.items() if not isinstance(entry, Entry)]:
            raise UserError(
                f"stages.{node.name} stored {strays[0]}, which is no Entry. Wrap a tensor in Entry.of()."
            )
        if works := session.decisions.works[node.name]:
            DECIDED.set(
                step.store, Decided(tuple(works)).merged(DECIDED.get(step.store) or Decided(), None)
            )
    return steps


def _incoming(needs: Sequence[_Step]) -> Store:
    """A copy of the need's store or, for several, each one's changes since the last step that they share."""
    if len(needs) == 1:
        return needs[0].store.copy()
    lines = [(*step.history, step) for step in needs]
    common = [step for step in lines[0] if all(step in line for line in lines)] if lines else []
    return merge(common[-1].store if common else Store(), [step.store for step in needs])
