"""Planning: run every stage, pull nothing, and check what they declared."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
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

    @property
    def name(self) -> str:
        return self.ctx.node.name

    @property
    def line(self) -> tuple[_Step, ...]:
        """Its history, and then the step itself."""
        return (*self.history, self)


_StepsByRank = dict[Rank | None, _Step]  # of one stage; the key is None if it has no ranks


@dataclass
class Plan:
    """A job whose stages have all run. Its session holds what they declared."""

    job: Job
    session: Session
    contexts: list[Context]  # one for each stage and rank, in running order

    @cached_property
    def nodes(self) -> list[Lazy]:
        """Every entry and work that the outputs and the open decisions depend on."""
        outputs = self.session.outputs
        roots: list[Lazy] = []
        for file in outputs.tensor_files.values():
            for entry in file.tensors.values():
                roots += entry.pieces()
        roots += [content for content in outputs.files.values() if isinstance(content, Work)]
        roots += outputs.reports.values()
        roots += self.session.decisions.open.values()
        return upstream(roots)

    @cached_property
    def work(self) -> list[Work[Any]]:
        return [node for node in self.nodes if isinstance(node, Work)]

    def wishes(self) -> Wishes:
        """Returns what other jobs' work could do for this one.

        That takes a cache, and is not worth doing for a plan that rests on a guess.
        """
        is_settled = not self.session.report.guesses or self.is_preliminary
        if self.session.settings.cache.enabled and is_settled:
            return wishes_of(self.work)
        return {}

    @property
    def is_preliminary(self) -> bool:
        """Whether a stage has planned without what a run does first, such as fetching files."""
        return bool(self.session.decisions.first)

    def output_bytes(self) -> int:
        return sum(file.nbytes for file in self.session.outputs.tensor_files.values())

    def identity(self) -> str:
        """Returns a digest of all that the result depends on: code, options, inputs, libraries."""
        return digest_of([ctx.identity() for ctx in self.contexts], library_versions())

    def for_the_public(self) -> dict[str, list[str]]:
        """Returns the public forms of the run's texts, and the config's values that are private.

        The manifest keeps this under `notes[PUBLIC]`, for `quantkiln package`:

        - "warnings" and "commands" replace the manifest's own.
        - "unpublished" has the keys of the notes to leave out.
        - "places" has the config's values that are paths or patterns, to be replaced by their
          last names. A Hub dataset's name is given in such an option too, and is not private.
        """
        config = self.job.config
        cache_dir = (config.get("cache") or {}).get("dir")
        places = {str(folder) for folder in (config["output"], cache_dir) if folder}
        remote: set[str] = set()
        for ctx in self.contexts:
            places.update(ctx.node.places)
            remote.update(ctx.remote)

        report = self.session.report
        commands = [command.public for command in report.commands if isinstance(command, Text)]
        return {
            "warnings": [str(public_form(warning)) for warning in report.warnings],
            "commands": commands,
            "unpublished": report.private_details,
            "places": sorted(places - remote),
        }

    def check_paths(self) -> None:
        """Refuses an output that would harm what the run needs, or whose paths are too long."""
        session = self.session
        precious = [*self.job.files, Path.cwd(), session.settings.cache.root.absolute()]
        session.output.check(session.inputs.declared, precious)
        if limit := system.longest_path():
            self._refuse_longer_paths(limit)

    def _refuse_longer_paths(self, limit: int) -> None:
        session = self.session
        names = (*session.outputs.files, *session.outputs.tensor_files)
        longest_name = max(map(len, names), default=0)
        # For each folder: the key that sets it, its path, and the longest name within it.
        folders = [("output", session.output.staging, longest_name + PARTIAL_NAME_LENGTH)]
        if self.work:
            key = "cache.dir" if session.settings.cache.enabled else "output"
            folders.append((key, session.cache.root.absolute(), CACHED_NAME_LENGTH))
        for key, folder, name_length in folders:
            excess = len(f"{folder}/") + name_length - limit
            if excess > 0:
                raise UserError(
                    f"Files in {folder} would have paths of more than {limit} characters, "
                    "which this system refuses. "
                    f"Shorten {key} by {excess}, or turn on Windows' setting LongPathsEnabled."
                )


def make_plan(
    job: Job,
    progress: Progress | None = None,
    decided: Mapping[str, Any] | None = None,
    cache: Cache | None = None,
) -> Plan:
    """Runs the job's stages, and checks what they declared.

    Each plan has a new session. `decided` is `Decisions.made` of the run's last plan, and `cache`
    is the one that the run has begun to use, with its locks and counts.
    """
    session, steps = _run_stages(job, decided or {}, cache)
    # The stages ran quietly, so that an attempt with a refused guess shows no warnings.
    if progress:
        session.progress = progress
    for warning in session.report.warnings:
        session.progress.warn(warning)
    _refuse_lost_work(steps)
    _note_later_changes(steps, session)
    plan = Plan(job, session, [step.ctx for step in steps])
    for warning in (*job.warnings, *_warnings_of_unused_work(plan)):
        plan.contexts[0].warn(warning)
    return plan


def _run_stages(
    job: Job, decided: Mapping[str, Any], cache: Cache | None
) -> tuple[Session, list[_Step]]:
    """Runs all stages in a quiet session, and returns it with their steps.

    If a stage refuses the job, and one before it has another guess, all start again with that.
    """
    settings, nodes = build(job)
    # A run that has begun keeps its peers, which hold the job's own connections.
    peers = cache.peers if cache else Peers.from_environment()
    refused_guesses: dict[str, int] = {}
    refusals: dict[int, UserError] = {}  # by the number of stages that had been planned
    while True:
        decisions = Decisions(made=dict(decided), refused=refused_guesses)
        session = Session(
            settings=settings,
            peers=peers,
            progress=Progress(quiet=True),
            config=job.config,
            wishes=job.wishes,
            decisions=decisions,
        )
        if cache:
            session.cache = cache
        planned: dict[str, _StepsByRank] = {}
        try:
            for node in nodes:
                needs = [planned[need] for need in node.needs]
                planned[node.name] = _run(node, session, needs)
            return session, _all_steps(planned.values())
        except UserError as error:
            refusals.setdefault(len(planned), error)

        # `needs` are still those of the stage that refused.
        guesser = _last_with_further_guesses(_all_steps(needs), decisions)
        if guesser is None:
            raise refusals[max(refusals)]  # of the plan that came furthest
        refused_guesses[guesser] = refused_guesses.get(guesser, 0) + 1


def _all_steps(stages: Iterable[_StepsByRank]) -> list[_Step]:
    steps: list[_Step] = []
    for by_rank in stages:
        steps += by_rank.values()
    return steps


def _last_with_further_guesses(steps: Sequence[_Step], decisions: Decisions) -> str | None:
    """Names the last stage, among the steps and their histories, that has another guess."""
    for step in reversed(steps):
        for past in reversed(step.line):
            if past.name in decisions.with_further_guesses:
                return past.name
    return None


def _warnings_of_unused_work(plan: Plan) -> list[str]:
    """Returns the warnings that stages left for the case that nothing needs a work of theirs."""
    used: set[Lazy] = set(plan.work)
    for works in plan.session.decisions.works.values():
        used.update(upstream(works))
    return [warning for work, warning in plan.session.report.unless_used if work not in used]


def _refuse_lost_work(steps: Sequence[_Step]) -> None:
    """Refuses a recipe without an output, and a stage whose changes reach none."""
    useful: set[str] = set()
    for step in steps:
        if step.ctx.has_output:
            useful.update(past.name for past in step.line)
    if not useful:
        raise UserError(
            "The recipe writes nothing. Add an export stage, or set evaluate.enabled=true."
        )
    problems = []
    for step in steps:
        if step.name not in useful and step.store != step.ctx.received:
            problems.append(
                f"stages.{step.name} changes tensors that no output uses. "
                "Name it in the needs of a later stage."
            )
    refuse(problems)


def _note_later_changes(steps: Sequence[_Step], session: Session) -> None:
    """Tells each stage that reports on the model which stages change it after that report."""
    reporting = [step for step in steps if step.name in session.outputs.reports]
    if not reporting:
        return
    covered: set[_Step] = set()  # the steps whose changes some report has seen
    for step in reporting:
        covered.update(step.history)
    changing = [step for step in steps if step not in covered and _changes_the_model(step)]
    for step in reporting:
        history = set(step.history)
        names = [later.name for later in changing if history.issubset(later.history)]
        step.ctx.changed_later.extend(dict.fromkeys(names))


def _changes_the_model(step: _Step) -> bool:
    """Whether the step replaces or removes a tensor.

    A stage that splits the tensors among ranks leaves the model as it is, and so does one that
    only adds some.
    """
    ctx = step.ctx
    splits_among_ranks = ctx.rank is not None and all(need.rank is None for need in ctx.needs)
    if splits_among_ranks:
        return False
    return any(step.store.get(name) is not entry for name, entry in ctx.received.items())


def _run(node: Node, session: Session, needs: Sequence[_StepsByRank]) -> _StepsByRank:
    """Runs one stage: once for each rank, or just once if it has no ranks."""
    ranks = _ranks_of(node, session, needs) or [None]
    steps = {rank: _start(node, session, needs, rank) for rank in ranks}
    for step in steps.values():
        node.stage.run(step.store, step.ctx)
        for name, entry in step.store.items():
            if not isinstance(entry, Entry):
                raise UserError(
                    f"stages.{node.name} stored {name}, which is no Entry. "
                    "Wrap a tensor in Entry.of()."
                )
        if works := session.decisions.works[node.name]:
            earlier = DECIDED.get(step.store) or Decided()
            DECIDED.set(step.store, Decided(tuple(works)).merged(earlier, base=None))
    return steps


def _ranks_of(node: Node, session: Session, needs: Sequence[_StepsByRank]) -> Sequence[Rank | None]:
    """Returns the ranks that a stage runs for: those of its needs, or else those that it names."""
    splits = {tuple(by_rank) for by_rank in needs if None not in by_rank}
    if len(splits) > 1:
        raise UserError(
            f"stages.{node.name} needs branches with different ranks. "
            "Give each branch its own stage."
        )
    if splits:
        return splits.pop()
    if not hasattr(node.stage, "ranks"):
        return ()
    whole = _start(node, session, needs, rank=None)
    ranks: Sequence[Rank] = node.stage.ranks(whole.store, whole.ctx)
    return ranks


def _start(node: Node, session: Session, needs: Sequence[_StepsByRank], rank: Rank | None) -> _Step:
    """Makes the store and the context that a stage starts from, and declares its paths."""
    # A need without ranks serves all ranks.
    before = [by_rank.get(rank) or by_rank[None] for by_rank in needs]
    store = _incoming(before)
    ctx = Context(session, node, [step.ctx for step in before], received=dict(store), rank=rank)
    for path in node.paths:
        for file in (path, *system.listing(path, "**/*")):
            ctx.input(file)
    history: list[_Step] = []
    for step in before:
        history += step.line
    return _Step(ctx, store, history=tuple(dict.fromkeys(history)))


def _incoming(needs: Sequence[_Step]) -> Store:
    """Returns a copy of the need's store.

    Of several needs, it merges each one's changes since the last step that they share.
    """
    if not needs:
        return Store()
    if len(needs) == 1:
        return needs[0].store.copy()
    lines = [need.line for need in needs]
    base = Store()
    for step in lines[0]:
        if all(step in line for line in lines):
            base = step.store
    return merge(base, [need.store for need in needs])
