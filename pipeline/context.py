"""What a stage is given besides the store.

That is its rank, the run's services, and the means to name inputs and outputs.

A context also says what the stage's cached results depend on. Its *origin* is all that the stage
starts from: the identities of its needs, its code, its inputs, the seed and the rank. Its
*identity* adds the stage's options, and goes into the origins of later stages. `key` takes the
origin, so a result depends only on those of the stage's own options that are given to `key`.
`aside`, `after` and `only_after` return copies with another origin.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from pipeline.digest import digest_of
from pipeline.entry import Entry, upstream
from pipeline.errors import UserError
from pipeline.graph import Node
from pipeline.lazy import torch
from pipeline.progress import Progress
from pipeline.ranks import Rank
from pipeline.result_key import ResultKey
from pipeline.results import Content, Outputs, Report, TensorFile
from pipeline.session import Session
from pipeline.system import IGNORES_CASE
from pipeline.tensorfile import Container, safetensors_container
from pipeline.text import Text, leaves_its_folder, private
from pipeline.work import Work, joined, wishes_of

T = TypeVar("T")


@dataclass(eq=False)
class Context:
    """A stage's view of the run.

    `rank`, `seed`, `input`, `warn`, `save`, `save_tensors` and `decided` are public. The rest is
    for our stages.
    """

    _session: Session
    node: Node
    needs: Sequence[Context]  # of the stages that this one needs
    received: Mapping[str, Entry]  # the tensors as the stage was given them
    rank: Rank | None = None
    inputs: list[Path] = field(default_factory=list)  # the files that the stage has declared
    # Inputs that are no files of the user's: a Hub dataset's name, or the shipped text's digest.
    remote: list[str] = field(default_factory=list)
    changes: tuple[str, ...] = ()  # what the stage has done to the store so far; see `after`
    has_output: bool = False
    is_idle: bool = False  # a stage may say that, in this job, it does nothing
    # The stages that go on to change the tensors that this one reports on.
    changed_later: list[str] = field(default_factory=list)
    _asides: list[Context] = field(default_factory=list)
    _identity: str | None = None

    def __post_init__(self) -> None:
        session = self._session
        self.settings = session.settings
        self.seed = session.settings.seed
        self.recipe = session.config
        self.peers = session.peers
        self.digest = session.inputs.digest
        # These two are of the whole run, so far.
        self.report = session.report
        self.outputs = session.outputs

    @property
    def device(self) -> torch.device:
        return self._session.device

    @property
    def progress(self) -> Progress:
        return self._session.progress

    @property
    def scratch(self) -> Path:
        return self._session.output.scratch

    def input(self, path: Path) -> Path:
        """Declares a file that the stage reads, or a folder that it reads from.

        It is protected, and a file's content goes into cache keys and the manifest. Options of type
        `Path` are declared for you.
        """
        if not path.exists():
            raise UserError(
                f"{path} does not exist. Check the path; a relative one starts at {Path.cwd()}."
            )
        self._session.inputs.add(path.absolute(), self.node.name)
        if path.is_file():
            self.inputs.append(path.absolute())
        return path

    def warn(self, message: str, details: Mapping[str, list[str]] | None = None) -> None:
        """Shows a warning at once, and keeps it in the manifest. A repeated one is dropped.

        The details are only listed in the manifest. A path goes into a message through `sentence`.
        What a user's stage says may hold any path, so it is not published.
        """
        details = details or {}
        may_be_published = isinstance(message, Text) or self.node.is_built_in
        if not may_be_published:
            instead = f"The stage {self.node.name}, which is not quantkiln's, gave a warning."
            message = private(message, instead)
            self.report.private_details.extend(details)
        if message in self.report.warnings:
            return
        self.report.warnings.append(message)
        self.progress.warn(message)
        for kind, items in details.items():
            self.report.details.setdefault(kind, []).extend(items)

    def save(self, name: str, content: Content) -> None:
        """Adds a small file to the output: bytes, or a file to copy.

        Such files are written last, in the order in which they are added.
        """
        self.outputs.files[self._claim(name)] = content

    def save_tensors(
        self,
        name: str,
        tensors: Mapping[str, Entry],
        lay_out: Callable[[Mapping[str, Entry]], Container] = safetensors_container,
    ) -> None:
        """Adds a file of tensors to the output.

        The files of one pipeline stage's ranks are written together.
        """
        together = (self.node.name, self.rank.pp if self.rank else name)
        self.outputs.tensor_files[self._claim(name)] = TensorFile(dict(tensors), together, lay_out)

    def score(self, metrics: Work[dict[str, Any]], is_asked_for: bool = True) -> None:
        """Adds figures to the run's report.

        Figures that nobody asked for do not count as an output, so they alone do not make a stage's
        work worth doing.
        """
        self.outputs.reports[self.node.name] = metrics
        self.has_output |= is_asked_for

    def decided(self, work: Work[T] | None, *guesses: T, caveats: Sequence[str] | None = None) -> T:
        """Returns a value that the output's tensors or their shapes depend on, or a guess at it.

        A plan goes on with the first guess that no later stage refuses, and shows the `caveats`.
        A run then does the work, if there is any, and plans again with its result. Without a work,
        the first guess that no later stage refuses is final.
        """
        decisions = self._session.decisions
        stage = self.node.name
        if work is None:
            return decisions.guess(stage, guesses)

        decisions.works[stage].append(work)
        key = work.key() if work.key else None
        name = digest_of(stage, work.label, key)
        if name not in decisions.made and decisions.is_deciding:
            # We were called from the work of another decision, which needs the true value now.
            decisions.make(name, work)
        if name in decisions.made:
            result: T = decisions.made[name]
            return result

        decisions.open.setdefault(name, work)
        if caveats is None:
            caveats = [
                f"What stages.{stage} chooses is a guess. A run first does its pass {work.label}."
            ]
        self.report.guesses += caveats
        return decisions.guess(stage, guesses)

    def on_trial(self) -> Context:
        """Returns a context whose outputs and warnings stay in a session of its own.

        It serves to plan something and then discard it. The cache, the declared inputs and the
        decisions are still the run's.
        """
        session = copy(self._session)
        session.cache = self._session.cache  # made on first use, so the copy may not have it yet
        session.progress = Progress(quiet=True)
        session.outputs = Outputs()
        session.report = Report()
        return replace(self, _session=session)

    def aside(self) -> Context:
        """Returns a context for inputs that this one's cached results do not depend on.

        The outgoing store still depends on them.
        """
        aside = replace(self, inputs=[], remote=[], _asides=[])
        self._asides.append(aside)
        return aside

    def after(self, change: str) -> Context:
        """Returns a context for results that depend on a change that this stage has made.

        They depend on the incoming store, and on all of the stage's changes to it so far.
        """
        return replace(self, changes=(*self.changes, change))

    def only_after(self, earlier: Context | None) -> Context:
        """Returns a context for results that depend on the store as an earlier stage left it.

        They depend on none of the stages since. With None, they depend on nothing but the options
        of their key.
        """
        if earlier is None:
            return replace(self, needs=[], inputs=[], remote=[], changes=(), _identity=None)
        return replace(self, needs=[earlier], changes=(), _identity=None)

    def key(self, kind: str, *options: object) -> ResultKey:
        """Returns the key of a result that depends on the incoming store and on `options`."""
        return ResultKey(self._session, kind, options, self._origin, self._planned_origin)

    def expect(self, entries: Iterable[Entry]) -> None:
        """Says that the entries may be needed later.

        The wishes of the works behind them join the session's. A work with the same key then grants
        them on its way, so that their results are in the cache when they are needed.
        """
        wishes = wishes_of(upstream(entries))
        self._session.wishes = joined([self._session.wishes, wishes])

    def identity(self) -> str:
        """Returns a digest that stands for the store as this stage leaves it."""
        if self._identity is None:
            origin = self._origin()
            options = self._options()
            asides = [aside._origin() for aside in self._asides]
            self._identity = digest_of(origin, options, asides)
        return self._identity

    def _options(self) -> tuple[str, int]:
        """Returns the stage's options, and how many of its guesses have been refused."""
        refused_guesses = self._session.decisions.refused.get(self.node.name, 0)
        return self.node.options, refused_guesses

    def _origin(self) -> str:
        """Returns a digest of all that the stage starts from, with files by their content."""
        files = [(self._session.inputs.name(path), self.digest(path)) for path in self.inputs]
        before = [need.identity() for need in self.needs]
        return digest_of(
            before, self.node.code, files, self.remote, self.changes, self.seed, self.rank
        )

    def _planned_origin(self) -> str:
        """Returns a digest like `_origin`, but with files by their path, so that none is read."""
        before = []
        for need in self.needs:
            origin = need._planned_origin()
            asides = [aside._planned_origin() for aside in need._asides]
            before.append((origin, need._options(), asides))
        settings = self.settings
        results_folder = settings.cache.root if settings.cache.enabled else settings.output
        place = (settings.device, results_folder)
        return digest_of(
            before, self.inputs, self.remote, self.changes, self.seed, self.rank, place
        )

    def _claim(self, name: str) -> str:
        """Checks that the stage may write a file of that name, and returns the name normalized."""
        if leaves_its_folder(name):
            raise UserError(
                f"stages.{self.node.name} would write {name}, outside the output. "
                "Use a relative name."
            )
        path = str(PurePosixPath(name))
        spelling = str.lower if IGNORES_CASE else str
        taken = (*self.outputs.files, *self.outputs.tensor_files)
        if spelling(path) in map(spelling, taken):
            raise UserError(
                f"{path} would be written twice. "
                f"Give stages.{self.node.name} its own folder or file name."
            )
        self.has_output = True
        return path
