"""The stages that load a ReDrafter head and add it to a base model."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline import Context, Fact, Stage, Store, UserError
from pipeline.options import Count, Location
from stages.formats.drafter import Drafter, drafter_files, read_drafter
from stages.formats.format import DRAFTER_SETTINGS
from stages.models.model import whole_model_of
from stages.models.provenance import provenance_of
from stages.sources import hub
from stages.sources.weights import finite

LOADED_DRAFTER = Fact[Drafter]("loaded_drafter", "load_drafter")


@dataclass(frozen=True)
class LoadDrafter(Stage):
    """Reads a ReDrafter head from its folder, for `AddDrafter`."""

    path: Location

    def run(self, store: Store, ctx: Context) -> None:
        if self.path is None:
            raise UserError("Name the drafter's folder: drafter.path=FOLDER.")
        folder = ctx.input(hub.folder_of(self.path, "drafter.path"))
        files = [ctx.input(path) for path in drafter_files(folder)]
        LOADED_DRAFTER.set(store, read_drafter(*files))


@dataclass(frozen=True)
class AddDrafter(Stage):
    """Adds the loaded drafter's tensors and settings to the base model.

    It comes after quantize, so that the drafter stays float, and before shard, which splits it with
    the rest.
    """

    num_beams: Count = 5
    draft_len: Count = 5
    greedy: bool = True

    def run(self, store: Store, ctx: Context) -> None:
        model = whole_model_of(store)
        drafter = LOADED_DRAFTER.require(store)
        if DRAFTER_SETTINGS.get(store):
            raise UserError(f"{model.folder} has a drafter already. Name its base in model.path.")
        if provenance_of(store).rotation == "stream":
            raise UserError(
                "The drafter reads the base's residual stream, which is rotated. "
                "Use quant.rotate=values."
            )
        _refuse_other_size("hidden size", drafter.hidden, model.spec.hidden)
        _refuse_other_size("vocabulary", drafter.vocab, model.spec.vocab)
        for name, entry in drafter.tensors.items():
            store[name] = finite(entry, name, model.dtype)
        settings = {
            "redrafter_num_layers": drafter.layers,
            "redrafter_hidden_size": drafter.hidden,
            "redrafter_exit_dim": drafter.exit_dim,
            "redrafter_is_rnn": drafter.recurrent,
            "redrafter_num_beams": self.num_beams,
            "redrafter_draft_len_per_beam": self.draft_len,
            "redrafter_greedy_search": self.greedy,
        }
        DRAFTER_SETTINGS.set(store, settings)


def _refuse_other_size(what: str, in_drafter: int, in_base: int) -> None:
    if in_drafter != in_base:
        raise UserError(
            f"The drafter's {what} is {in_drafter}, and the base's is {in_base}. "
            "Use the base it was trained for."
        )
