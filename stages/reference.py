"""The float model that a store is scored against."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline import Context, Store, UserError
from pipeline.manifest import Manifest
from pipeline.text import any_path, private, sentence
from stages.data.evaluation import Evaluation
from stages.load import Checkpoint
from stages.models.kv_scales import KV
from stages.models.manifests import find_manifest, recorded
from stages.models.model import FILES_READ, SOURCE, is_quantized, model_of
from stages.models.provenance import Provenance, provenance_of
from stages.passes.scores import Against
from stages.sources import hub
from stages.sources.companions import WEIGHTS, matches, model_digest

ANCESTORS = 16
_KEY = "evaluate.reference"


@dataclass(frozen=True)
class Reference:
    store: Store
    recorded: dict[Path, str]  # the digests that its files had when the model was made from it
    name: str | None = None  # for the public, if the user has named it

    @staticmethod
    def of(store: Store, options: Evaluation, ctx: Context, is_as_loaded: bool) -> Reference:
        """The one that is named, or else the float original."""
        if not options.reference:
            return _float_ancestor(store, ctx, is_as_loaded, may_download=options.is_asked_for)
        checkpoint = _with_same_code(
            Checkpoint(options.reference, adapter=options.adapter), SOURCE.require(store)
        )
        opened = checkpoint.open(ctx, "auto", _KEY)
        _refuse_other_sizes(store, opened)
        names = [
            hub.public_name(model_of(opened).folder.absolute()),
            *provenance_of(opened).for_the_public().adapters,
        ]
        return Reference(opened, {}, " with ".join(names))

    def against(self, ctx: Context) -> Against:
        """Reads its files, and refuses any that has changed since the model was made from it."""
        for path, digest in self.recorded.items():
            if ctx.digest(path) != digest:
                raise UserError(f"{path} has changed since the model was made from it. Set {_KEY}.")
        digest = model_digest(
            (path.name, ctx.digest(path)) for path in FILES_READ.require(self.store)
        )
        return Against(digest, is_original(self.store), self.name)


def is_float(store: Store) -> bool:
    return (
        "quantization_config" not in model_of(store).config
        and not KV.get(store)
        and not is_quantized(store)
    )


def is_original(store: Store) -> bool:
    return is_float(store) and not provenance_of(store).dequantized


def _float_ancestor(
    store: Store, ctx: Context, is_as_loaded: bool, may_download: bool
) -> Reference:
    """Where the manifests do not lead to an original, it is the earliest model that was read as floats."""
    dequantized: Reference | None = None
    obstacle = UserError(
        f"The model is quantized and does not record its source. Name the float model in {_KEY}."
    )
    try:
        for generation, ancestor in enumerate(_ancestors(SOURCE.require(store), ctx, may_download)):
            # A float output that is scored as it is has an ancestor too.
            is_itself = (
                is_as_loaded and not generation and find_manifest(model_of(ancestor.store).folder)
            )
            if not is_float(ancestor.store) or (is_itself and is_original(ancestor.store)):
                continue
            _refuse_other_sizes(store, ancestor.store)
            if is_original(ancestor.store):
                return ancestor
            dequantized = ancestor
    except UserError as error:
        obstacle = error
        if dequantized:
            ctx.warn(sentence("The float original is not used for the score. {}", private(error)))
    if dequantized is None:
        raise obstacle
    return dequantized


def _ancestors(source: Store, ctx: Context, may_download: bool) -> Iterator[Reference]:
    """The source itself, then the model that it was made from, and so on."""
    digests: dict[Path, str] = {}
    for _ in range(ANCESTORS):
        yield Reference(source, dict(digests))
        manifest = find_manifest(model_of(source).folder)
        if not manifest or not isinstance(manifest.config.get("model"), dict):
            return
        done = recorded(manifest.checkpoints["."]) if "." in manifest.checkpoints else Provenance()
        if len(provenance_of(source).adapters) > len(
            done.adapters
        ):  # an ancestor would lack what was merged since
            return
        checkpoint, known = Checkpoint.recorded(manifest), len(ctx.inputs)
        if (
            "packaged" in manifest.notes and checkpoint.path != done.source
        ):  # it has only a folder's last name
            return
        if checkpoint.path and not may_download:
            folder = hub.at_hand(checkpoint.path, checkpoint.revision, _KEY)
            checkpoint = replace(checkpoint, path=str(folder), revision=None)
        source = _with_same_code(checkpoint, source).open(ctx, "auto", _KEY)
        digests |= _recorded_digests(manifest, ctx.inputs[known:])


def _refuse_other_sizes(store: Store, reference: Store) -> None:
    own, other = (model_of(each).table.sizes for each in (store, reference))
    if (own.layers, own.hidden, own.vocab) != (other.layers, other.hidden, other.vocab):
        raise UserError(
            f"{model_of(reference).folder} has other sizes than the model. Set {_KEY} to its source."
        )


def _with_same_code(checkpoint: Checkpoint, store: Store) -> Checkpoint:
    """A family that a user declared is not found by its model_type, and neither is remote code."""
    model = model_of(store)
    family = model.declaration.architecture if model.declaration else None
    own = None if type(family).__module__.startswith("stages.") else family
    own_family = None if type(model.family).__module__.startswith("stages.") else model.family
    return replace(
        checkpoint, architecture=own, family=own_family, trust_remote_code=model.trust_remote_code
    )


def _recorded_digests(manifest: Manifest, paths: Sequence[Path]) -> dict[Path, str]:
    """Of the weights and the configs. The model may have moved, so they are found by name."""
    records = [each for each in manifest.inputs if each.stage == "load"]
    names = Counter(any_path(each.path).name for each in records)
    digests = {each.path: each.digest for each in records}
    digests |= {
        any_path(each.path).name: each.digest
        for each in records
        if names[any_path(each.path).name] == 1
    }
    found = {
        path: digests.get(str(path)) or digests.get(path.name)
        for path in paths
        if matches(path.name, (*WEIGHTS, "*config.json"))
    }
    return {path: digest for path, digest in found.items() if digest}
