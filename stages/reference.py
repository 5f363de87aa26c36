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

ANCESTORS = 16  # the most generations that are followed back through manifests
_KEY = "evaluate.reference"


@dataclass(frozen=True)
class Reference:
    """A model to score against, opened as a store."""

    store: Store
    recorded: dict[Path, str]  # the digests that its files had when the model was made from it
    name: str | None = None  # for the public, if the user has named it

    @staticmethod
    def of(store: Store, options: Evaluation, ctx: Context, is_as_loaded: bool) -> Reference:
        """Opens the reference that the options name or, if they name none, the float original.

        `is_as_loaded` says that the store will be scored just as it was loaded. If it is then a
        float output of ours, its reference is the model that it was made from, and not itself.
        """
        if not options.reference:
            return _float_ancestor(store, ctx, is_as_loaded, may_download=options.is_asked_for)
        named = Checkpoint(options.reference, adapter=options.adapter)
        opened = _with_same_code(named, SOURCE.require(store)).open(ctx, "auto", _KEY)
        _refuse_other_sizes(store, opened)
        base_name = hub.public_name(model_of(opened).folder.absolute())
        adapters = provenance_of(opened).for_the_public().adapters
        return Reference(opened, recorded={}, name=" with ".join([base_name, *adapters]))

    def against(self, ctx: Context) -> Against:
        """Identifies the reference by the digests of its files.

        It refuses any that has changed since the model was made from it.
        """
        for path, digest in self.recorded.items():
            if ctx.digest(path) != digest:
                raise UserError(f"{path} has changed since the model was made from it. Set {_KEY}.")
        files = FILES_READ.require(self.store)
        digest = model_digest((path.name, ctx.digest(path)) for path in files)
        return Against(digest, is_original(self.store), self.name)


def is_float(store: Store) -> bool:
    """Whether nothing in the store is quantized now, not even its KV cache."""
    return (
        "quantization_config" not in model_of(store).config
        and not KV.get(store)
        and not is_quantized(store)
    )


def is_original(store: Store) -> bool:
    """Whether the store is float, and was not dequantized to become so."""
    return is_float(store) and not provenance_of(store).dequantized


def _float_ancestor(
    store: Store, ctx: Context, is_as_loaded: bool, may_download: bool
) -> Reference:
    """Follows the manifests back to the float original.

    Where they do not lead to one, it gives the earliest ancestor that is float only because it was
    dequantized.
    """
    dequantized: Reference | None = None
    obstacle = UserError(
        f"The model is quantized and does not record its source. Name the float model in {_KEY}."
    )
    try:
        for generation, ancestor in enumerate(_ancestors(SOURCE.require(store), ctx, may_download)):
            has_parent = False
            if is_as_loaded and generation == 0:
                # A float output that is scored as it is has an ancestor too.
                has_parent = bool(find_manifest(model_of(ancestor.store).folder))
            if not is_float(ancestor.store):
                continue
            if has_parent and is_original(ancestor.store):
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
        output = Provenance()  # as the run that made this model left it
        if "." in manifest.checkpoints:
            output = recorded(manifest.checkpoints["."])
        if len(provenance_of(source).adapters) > len(output.adapters):
            return  # an ancestor would lack what was merged since
        checkpoint = Checkpoint.recorded(manifest)
        if "packaged" in manifest.notes and checkpoint.path != output.source:
            return  # a package's manifest has only a folder's last name
        earlier_inputs = len(ctx.inputs)
        if checkpoint.path and not may_download:
            folder = hub.at_hand(checkpoint.path, checkpoint.revision, _KEY)
            checkpoint = replace(checkpoint, path=str(folder), revision=None)
        source = _with_same_code(checkpoint, source).open(ctx, "auto", _KEY)
        digests |= _recorded_digests(manifest, ctx.inputs[earlier_inputs:])


def _refuse_other_sizes(store: Store, reference: Store) -> None:
    ours = model_of(store).table.sizes
    theirs = model_of(reference).table.sizes
    if (ours.layers, ours.hidden, ours.vocab) != (theirs.layers, theirs.hidden, theirs.vocab):
        raise UserError(
            f"{model_of(reference).folder} has other sizes than the model. "
            f"Set {_KEY} to its source."
        )


def _with_same_code(checkpoint: Checkpoint, store: Store) -> Checkpoint:
    """The checkpoint, set to be opened with whatever code of the user's the store was opened with.

    A family that a user declared is not found by its model_type, and neither is remote code.
    """
    model = model_of(store)
    architecture = model.declaration.architecture if model.declaration else None
    return replace(
        checkpoint,
        architecture=None if _is_built_in(architecture) else architecture,
        family=None if _is_built_in(model.family) else model.family,
        trust_remote_code=model.trust_remote_code,
    )


def _is_built_in(instance: object) -> bool:
    return type(instance).__module__.startswith("stages.")


def _recorded_digests(manifest: Manifest, paths: Sequence[Path]) -> dict[Path, str]:
    """The digests that a manifest has for the weights and the configs among `paths`.

    The model may have moved, so a file is also found by its name, where that is unique.
    """
    loaded = [file for file in manifest.inputs if file.stage == "load"]
    name_counts = Counter(any_path(file.path).name for file in loaded)
    by_path_or_name = {file.path: file.digest for file in loaded}
    for file in loaded:
        name = any_path(file.path).name
        if name_counts[name] == 1:
            by_path_or_name[name] = file.digest

    digests = {}
    for path in paths:
        digest = by_path_or_name.get(str(path)) or by_path_or_name.get(path.name)
        if digest and matches(path.name, (*WEIGHTS, "*config.json")):
            digests[path] = digest
    return digests
