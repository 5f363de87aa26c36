"""What a stage is given besides the store: its rank, the run's services, and the means to name inputs and outputs."""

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
    """`rank`, `seed`, `input`, `warn`, `save`, `save_tensors` and `decided` are public. The rest is for our stages."""

    _session: Session
    node: Node
    needs: Sequence[Context]
    received: Mapping[str, Entry]  # the tensors as the stage was given them
    rank: Rank | None = None
    inputs: list[Path] = field(default_factory=list)
    remote: list[str] = field(
        default_factory=list
    )  # inputs that are none of the user's files, by name or by digest
    changes: tuple[str, ...] = ()
    has_output: bool = False
    is_idle: bool = False  # a stage may say that, in this job, it does nothing
    changed_later: list[str] = field(
        default_factory=list
    )  # stages that go on to change the tensors it reports on
    _asides: list[Context] = field(default_factory=list)
    _identity: str | None = None

    def __post_init__(self) -> None:
        session = self._session
        self.settings, self.seed, self.recipe = (
            session.settings,
            session.settings.seed,
            session.config,
        )
        self.peers, self.digest = session.peers, session.inputs.digest
        self.report, self.outputs = session.report, session.outputs  # of the whole run, so far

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
        """Declare a file that the stage reads, or a folder that it reads from: it is protected, and a file's
        content goes into cache keys and the manifest. Options of type `Path` are declared for you."""
        if not path.exists():
            raise UserError(
                f"{path} does not exist. Check the path; a relative one starts at {Path.cwd()}."
            )
        self._session.inputs.add(path.absolute(), self.node.name)
        if path.is_file():
            self.inputs.append(path.absolute())
        return path

    def warn(self, message: str, details: Mapping[str, list[str]] | None = None) -> None:
        """Shown once, at once, and kept in the manifest. The details are only listed there.

        A path goes into a message through `sentence`. What a user's stage says may hold any, so it is not published.
        """
        if not (isinstance(message, Text) or self.node.is_built_in):
            message = private(
                message, f"The stage {self.node.name}, which is not quantkiln's, gave a warning."
            )
            self.report.private_details += details or ()
        if message not in self.report.warnings:
            self.report.warnings.append(message)
            self.progress.warn(message)
            for kind, items in (details or {}).items():
                self.report.details.setdefault(kind, []).extend(items)

    def save(self, name: str, content: Content) -> None:
        """Add a small file to the output: bytes, or a file to copy. Such files are written last, in this order."""
        self.outputs.files[self._claim(name)] = content

    def save_tensors(
        self,
        name: str,
        tensors: Mapping[str, Entry],
        lay_out: Callable[[Mapping[str, Entry]], Container] = safetensors_container,
    ) -> None:
        """Add a file of tensors to the output. The files of one pipeline stage's ranks are written together."""
        together = (self.node.name, self.rank.pp if self.rank else name)
        self.outputs.tensor_files[self._claim(name)] = TensorFile(dict(tensors), together, lay_out)

    def score(self, metrics: Work[dict[str, Any]], is_asked_for: bool = True) -> None:
        """Figures that nobody asked for do not count as an output, for which a stage's work would be worth doing."""
        self.outputs.reports[self.node.name] = metrics
        self.has_output |= is_asked_for

    def decided(self, work: Work[T] | None, *guesses: T, caveats: Sequence[str] | None = None) -> T:
        """A value that the output's tensors or their shapes depend on.

        A plan goes on with the first guess that no later stage refuses, and shows the `caveats`. A run then does
        the work, if there is any, and plans again with its result.
        """
        decisions, stage = self._session.decisions, self.node.name
        if work is None:
            return decisions.guess(stage, guesses)
        decisions.works[stage].append(work)
        name = digest_of(stage, work.label, work.key and work.key())
        if (
            name not in decisions.made and decisions.is_deciding
        ):  # the work of another decision has come upon this one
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
        """Whatever is declared or warned of through this one stays in a session of its own."""
        session = copy(self._session)
        session.cache = self._session.cache
        session.progress, session.outputs, session.report = (
            Progress(quiet=True),
            Outputs(),
            Report(),
        )
        return replace(self, _session=session)

    def aside(self) -> Context:
        """For inputs that the outgoing store depends on, though the results that this context caches do not."""
        self._asides.append(aside := replace(self, inputs=[], remote=[], _asides=[]))
        return aside

    def after(self, change: str) -> Context:
        """For the results that depend on the incoming store as this stage has changed it so far."""
        return replace(self, changes=(*self.changes, change))

    def only_after(self, earlier: Context | None) -> Context:
        """For the results that depend on the store as an earlier stage left it, and on none of the stages since.

        With None, they depend on nothing but the options of their key.
        """
        if earlier is None:
            return replace(self, needs=[], inputs=[], remote=[], changes=(), _identity=None)
        return replace(self, needs=[earlier], changes=(), _identity=None)

    def key(self, kind: str, *options: object) -> ResultKey:
        """Of a result of this stage that depends on the incoming store and on `options`."""
        return ResultKey(self._session, kind, options, self._origin, self._planned_origin)

    def expect(self, entries: Iterable[Entry]) -> None:
        """Says that these may be needed later, so that work which is planned from now on takes their wishes along."""
        self._session.wishes = joined([self._session.wishes, wishes_of(upstream(entries))])

    def identity(self) -> str:
        """Stands for the store as this stage leaves it."""
        if self._identity is None:
            self._identity = digest_of(
                self._origin(), self._options(), [each._origin() for each in self._asides]
            )
        return self._identity

    def _options(self) -> tuple[str, int]:
        return self.node.options, self._session.decisions.refused.get(self.node.name, 0)

    def _origin(self) -> str:
        files = [(self._session.inputs.name(path), self.digest(path)) for path in self.inputs]
        before = [need.identity() for need in self.needs]
        return digest_of(
            before, self.node.code, files, self.remote, self.changes, self.seed, self.rank
        )

    def _planned_origin(self) -> str:
        before = [
            (
                need._planned_origin(),
                need._options(),
                [aside._planned_origin() for aside in need._asides],
            )
            for need in self.needs
        ]
        settings = self.settings
        place = (
            settings.device,
            settings.cache.root if settings.cache.enabled else settings.output,
        )
        return digest_of(
            before, self.inputs, self.remote, self.changes, self.seed, self.rank, place
        )

    def _claim(self, name: str) -> str:
        path = PurePosixPath(name)
        if leaves_its_folder(name):
            raise UserError(
                f"stages.{self.node.name} would write {name}, outside the output. Use a relative name."
            )
        spelling = str.lower if IGNORES_CASE else str
        if spelling(str(path)) in map(spelling, (*self.outputs.files, *self.outputs.tensor_files)):
            raise UserError(
                f"{path} would be written twice. Give stages.{self.node.name} its own folder or file name."
            )
        self.has_output = True
        return str(path)
