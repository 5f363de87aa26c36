"""What has been done to the weights in a store."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pipeline.store import Fact, Store
from pipeline.text import is_anchored
from stages.sources.hub import public_name

Names = dict[str, list[str]]  # of modules, as the files have them
# For messages: what each value of `Provenance.rotation` has rotated.
ROTATED: dict[Any, str] = {"stream": "the residual stream", "values": "each head's values"}
BLIND = "it can no longer see pictures"
# The fields that quantizing sets. `texts` and `pictures` are not among them, as dequantized weights
# still depend on those.
_OF_QUANTIZING = (
    "solved", "samples", "tokens_per_input", "bounded_samples", "imatrix", "like", "mix",
    "group_size", "rules", "budgeted", "context", "floats", "solved_share", "only_rounded",
    "unscored",
)  # fmt: skip


@dataclass(frozen=True)
class Provenance:
    """What was done to the weights.

    The stage that does a thing records it. It is saved with each checkpoint, and `load` reads it
    back.
    """

    source: str | None = None  # the Hub id of the original model, through any earlier runs
    card: dict[str, Any] = field(default_factory=dict)  # its licence, languages and tags
    adapters: tuple[str, ...] = ()  # that were merged, in order: each a Hub id or an absolute path
    dequantized: bool = False  # the weights were quantized once, and then read as floats
    # The public names of the calibration texts that the weights depend on.
    texts: tuple[str, ...] = ()
    pictures: int = 0  # the most samples with pictures that were among those
    steps: tuple[str, ...] = ()  # what users' stages have done, each in its own words
    # What was rotated. The stream's rotation comes with that of the values, if any.
    rotation: Literal["values", "stream"] | None = None
    untied: int = 0  # the parameters that the rotation added by untying the head
    smoothed: bool = False
    solved: bool | None = None  # whether a solver moved the weights; None if that is not known
    samples: int | None = None  # the most that the solver was given
    # The tokens that those samples give each input channel, in the solved layer that gets fewest.
    tokens_per_input: float | None = None
    # Whether data.samples=auto took fewer than the model could use, to bound the time.
    bounded_samples: bool = False
    imatrix: bool = False  # the weights were rounded by an importance matrix of the user's
    like: bool = False  # quant.like gave the tensors' GGUF types
    # With export.like, where a converter's GGUF gives the layout: the share of the matrices'
    # weights that is solved.
    solved_share: float | None = None
    only_rounded: tuple[str, ...] = ()  # with export.like, the tensors that are rounded, not solved
    # The tensors of `only_rounded` that stand for no weight of the model, so no score sees them.
    unscored: tuple[str, ...] = ()
    mix: str | None = None  # the name of GGUF's mix of block types, such as Q4_K_M
    group_size: int | None = None  # the size that quant.group_size=auto chose
    rules: Names = field(default_factory=dict)  # the modules that each rule's pattern took
    budgeted: Names = field(default_factory=dict)  # by the encoding that a budget chose
    context: int | None = None  # budget.context: the tokens of KV cache that a budget left room for
    floats: Names = field(default_factory=dict)  # the modules that stay float, by the reason
    left_out: tuple[str, ...] = ()  # tensors that a format had no place for
    is_blind: bool = False  # the vision tower was left out
    # Options by which rank files compute something else than their model.
    departures: tuple[str, ...] = ()
    linked: tuple[str, ...] = ()  # files that came through a link out of the model's folder
    # Files of that folder that no loader reads, and that were not copied.
    unneeded: tuple[str, ...] = ()

    @property
    def transform(self) -> str | None:
        """The word for the transform that the weights have had, if any.

        After one, the model computes what it did, but its source's adapters no longer fit its
        weights.
        """
        if self.rotation:
            return "rotated"
        if self.smoothed:
            return "smoothed"
        return None

    def for_the_public(self) -> Provenance:
        """A copy without local paths, and without the names of the source folder's files."""
        adapters = tuple(public_name(name) if is_anchored(name) else name for name in self.adapters)
        return replace(self, adapters=adapters, linked=(), unneeded=())

    def model_name(self, base: str | None) -> str | None:
        """The last name of `base`, and those of the adapters that make it another model."""
        if not base:
            return None
        names = (base, *self.for_the_public().adapters)
        return "-".join(name.rpartition("/")[2] for name in names)

    def as_floats(self) -> Provenance:
        """A copy without what quantizing has recorded."""
        blank = Provenance()
        return replace(self, **{name: getattr(blank, name) for name in _OF_QUANTIZING})

    def merged(self, other: Provenance, base: Provenance) -> Provenance:
        """Joins two branches that began as `base`, and that each changed other tensors.

        `pipeline/store.py` calls it by this name when a stage needs two branches of the graph. Most
        fields take `other`'s value if that branch changed it.
        """
        changes = {}
        for name, value in vars(other).items():
            if value != getattr(base, name):
                changes[name] = value
        changes["steps"] = tuple(dict.fromkeys([*self.steps, *other.steps]))
        # Quantizing sets `solved`, so this asks whether both branches were quantized.
        if self.solved is not None and other.solved is not None:
            changes["floats"] = self._floats_in_both(other)
            changes["solved"] = self.solved or other.solved
        changes["rules"] = self.rules | other.rules
        return replace(self, **changes)

    def _floats_in_both(self, other: Provenance) -> Names:
        """The modules that stay float in both branches, by this one's reasons."""
        float_in_other = set().union(*other.floats.values())
        floats = {}
        for reason, names in self.floats.items():
            if in_both := float_in_other.intersection(names):
                floats[reason] = sorted(in_both)
        return floats


PROVENANCE = Fact[Provenance]("provenance", "load")


def provenance_of(store: Store) -> Provenance:
    return PROVENANCE.get(store) or Provenance()


def record(store: Store, **changes: Any) -> None:
    """Sets those fields of the store's provenance."""
    PROVENANCE.set(store, replace(provenance_of(store), **changes))


def record_step(store: Store, what: str) -> None:
    """Says what a stage has done to the model.

    The summary and the model card show it, and it is published.
    """
    record(store, steps=(*provenance_of(store).steps, str(what)))
