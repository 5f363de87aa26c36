"""What has been done to the weights in a store."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pipeline.store import Fact, Store
from pipeline.text import is_anchored
from stages.sources.hub import public_name

Names = dict[str, list[str]]  # of modules, as the files have them
ROTATED: dict[Any, str] = {"stream": "the residual stream", "values": "each head's values"}
BLIND = "it can no longer see pictures"
_OF_QUANTIZING = (
    "solved", "samples", "tokens_per_input", "bounded_samples", "imatrix", "like", "mix", "group_size", "rules",
    "budgeted", "context", "floats", "solved_share", "only_rounded", "unscored",
)  # fmt: skip


@dataclass(frozen=True)
class Provenance:
    """The stage that does a thing records it. It is saved with each checkpoint, and `load` reads it back."""

    source: str | None = None  # the Hub id of the first model in the line
    card: dict[str, Any] = field(default_factory=dict)  # its licence, languages and tags
    adapters: tuple[str, ...] = ()  # that were merged, in order: each a Hub id or an absolute path
    dequantized: bool = False  # the weights were quantized once, and then read as floats
    texts: tuple[
        str, ...
    ] = ()  # the public names of the calibration texts that the weights depend on
    pictures: int = 0  # the most samples with pictures that were among those
    steps: tuple[str, ...] = ()  # what users' stages have done, each in its own words
    rotation: Literal["values", "stream"] | None = (
        None  # the stream's comes with that of the values, if any
    )
    untied: int = 0  # the weights of the head that the rotation added
    smoothed: bool = False
    solved: bool | None = None  # whether a solver moved the weights; None if that is not known
    samples: int | None = None  # the most that it was given
    tokens_per_input: float | None = None  # that so many give the neediest layer
    bounded_samples: bool = (
        False  # data.samples=auto took fewer than the model could use, to bound the time
    )
    imatrix: bool = False  # the weights were rounded by an importance matrix of the user's
    like: bool = False  # their types are those of another file
    solved_share: float | None = (
        None  # of the matrices' weights, in a file that a converter has laid out
    )
    only_rounded: tuple[str, ...] = ()  # the other quantized tensors of that file
    unscored: tuple[
        str, ...
    ] = ()  # those of them that stand for no weight of the model, so that no score sees them
    mix: str | None = None  # of block types
    group_size: int | None = None  # that `auto` came to
    rules: Names = field(default_factory=dict)  # by pattern
    budgeted: Names = field(default_factory=dict)  # by the encoding that a budget chose
    context: int | None = None  # the tokens whose KV cache it has left room for
    floats: Names = field(default_factory=dict)  # by the reason why they stay so
    left_out: tuple[str, ...] = ()  # tensors that a format had no place for
    is_blind: bool = False  # a vision tower is among them
    departures: tuple[
        str, ...
    ] = ()  # options by which rank files compute something else than their model
    linked: tuple[str, ...] = ()  # files that came through a link out of the model's folder
    unneeded: tuple[
        str, ...
    ] = ()  # files of that folder that no loader reads, and that were not copied

    @property
    def transform(self) -> str | None:
        """After which the model computes what it did, but its source's adapters no longer fit its weights."""
        return "rotated" if self.rotation else "smoothed" if self.smoothed else None

    def for_the_public(self) -> Provenance:
        adapters = tuple(public_name(each) if is_anchored(each) else each for each in self.adapters)
        return replace(self, adapters=adapters, linked=(), unneeded=())

    def model_name(self, base: str | None) -> str | None:
        """The last name of `base`, and those of the adapters that make it another model."""
        names = (name.rpartition("/")[2] for name in (base or "", *self.for_the_public().adapters))
        return "-".join(names) if base else None

    def as_floats(self) -> Provenance:
        return replace(self, **{name: getattr(Provenance(), name) for name in _OF_QUANTIZING})

    def merged(self, other: Provenance, base: Provenance) -> Provenance:
        """Of two branches that each changed other tensors."""
        changes = {
            name: value for name, value in vars(other).items() if value != getattr(base, name)
        }
        changes["steps"] = tuple(dict.fromkeys([*self.steps, *other.steps]))
        floats = set().union(*other.floats.values())
        if self.solved is not None and other.solved is not None:
            changes["floats"] = {
                why: kept
                for why, names in self.floats.items()
                if (kept := sorted(floats & {*names}))
            }
        return replace(
            replace(self, **changes),
            solved=self.solved or other.solved,
            rules=self.rules | other.rules,
        )


PROVENANCE = Fact[Provenance]("provenance", "load")


def provenance_of(store: Store) -> Provenance:
    return PROVENANCE.get(store) or Provenance()


def record(store: Store, **done: Any) -> None:
    PROVENANCE.set(store, replace(provenance_of(store), **done))


def record_step(store: Store, what: str) -> None:
    """Says what a stage has done to the model. The summary and the model card show it, and it is published."""
    record(store, steps=(*provenance_of(store).steps, str(what)))
