"""What a stage's costly result depends on, written once for both the plan and the cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from pipeline.cache import CachedResult
from pipeline.digest import digest_of, library_versions
from pipeline.session import Session


@dataclass(frozen=True)
class ResultKey:
    """The key of a result, in two forms: an outline for plans, and the full key for the cache."""

    session: Session
    kind: str
    options: tuple[object, ...]
    origin: Callable[[], str]  # stands for the incoming store, with files by their content
    planned_origin: Callable[[], str]  # likewise, with files by their path, so that none is read

    def outline(self, *planned: object) -> str:
        """Returns a digest that is the same in plans that would share the result.

        It serves as a `Work.key`. `planned` stands in for the arguments of `opened`: the options
        that samples are drawn with, say, where `opened` gets the digest of the samples themselves.
        """
        return digest_of(self.planned_origin(), self.kind, self.options, planned)

    def wishes(self, *planned: object) -> Sequence[Any]:
        """Returns the wishes of the works that have this outline as their key.

        Granting them now saves those works their own passes.
        """
        if not self.session.wishes:
            return ()
        return self.session.wishes.get(self.outline(*planned), ())

    def opened(self, *known_to_run: object) -> AbstractContextManager[CachedResult]:
        """Opens the result in the cache. The arguments are what no plan knows, such as samples."""
        machine = (self.session.machine, library_versions())
        key = digest_of(self.origin(), self.options, known_to_run, machine)
        return self.session.cache.cached_result(self.kind, key)
