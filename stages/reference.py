"""The float model that a store is scored against."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline import Context, Store, UserError
from pipeline.manifest import Manifest
from stages.load import Checkpoint
from stages.models.kv_scales import KV
from stages.models.manifests import find_manifest
from stages.models.model import SOURCE, is_quantized, model_of
from stages.sources.companions import WEIGHTS, matches

ANCESTORS = 16


@dataclass(frozen=True)
class Reference:
    store: Store
    recorded: dict[Path, str]  # the digests that its files had when the model was made from it

    @staticmethod
    def of(store: Store, named: str | None, ctx: Context, is_as_loaded: bool) -> Reference:
        """The one that is named, or else the nearest float ancestor."""
        if named:
            checkpoint = _with_same_code(Checkpoint(named), SOURCE.require(store))
            found = Reference(checkpoint.open(ctx, "auto", "evaluate.reference"), {})
        else:
            found = _float_ancestor(store, ctx, is_as_loaded)
        own, other = (model_of(each).table.sizes for each in (store, found.store))
        if (own.layers, own.hidden, own.vocab) != (other.layers, other.hidden, other.vocab):
            raise UserError(
                f"{model_of(found.store).folder} has other sizes than the model. Set evaluate.reference to its source."
            )
        return found

    def refuse_changes(self, ctx: Context) -> None:
        for path, digest in self.recorded.items():
            if ctx.digest(path) != digest:
                raise UserError(f"{path} has changed since the model was made from it. Set evaluate.reference.")


def is_float(store: Store) -> bool:
    return "quantization_config" not in model_of(store).config and not KV.get(store) and not is_quantized(store)


def _float_ancestor(store: Store, ctx: Context, is_as_loaded: bool) -> Reference:
    source, recorded = SOURCE.require(store), dict[Path, str]()
    for generation in range(ANCESTORS):
        model = model_of(source)
        manifest = find_manifest(model.folder) if not is_float(source) or (is_as_loaded and not generation) else None
        if is_float(source) and not manifest:  # a float output that is scored as it is has an ancestor too
            return Reference(source, recorded)
        if not manifest or not isinstance(manifest.config.get("model"), dict):
            break
        known = len(ctx.inputs)
        source = _with_same_code(Checkpoint.recorded(manifest), source).open(ctx, "auto", "evaluate.reference")
        recorded |= _recorded_digests(manifest, ctx.inputs[known:])
    raise UserError(
        "The model is quantized and does not record its source. Name the float model in evaluate.reference."
    )


def _with_same_code(checkpoint: Checkpoint, store: Store) -> Checkpoint:
    """A family that a user declared is not found by its model_type, and neither is remote code."""
    model = model_of(store)
    family = model.declaration.architecture if model.declaration else None
    own = None if type(family).__module__.startswith("stages.") else family
    return replace(checkpoint, architecture=own, trust_remote_code=model.trust_remote_code)


def _recorded_digests(manifest: Manifest, paths: Sequence[Path]) -> dict[Path, str]:
    """Of the weights and the configs. The model may have moved, so they are found by name."""
    records = [each for each in manifest.inputs if each.stage == "load"]
    names = Counter(Path(each.path).name for each in records)
    digests = {each.path: each.digest for each in records}
    digests |= {Path(each.path).name: each.digest for each in records if names[Path(each.path).name] == 1}
    found = {
        path: digests.get(str(path)) or digests.get(path.name)
        for path in paths
        if matches(path.name, (*WEIGHTS, "*config.json"))
    }
    return {path: digest for path, digest in found.items() if digest}
