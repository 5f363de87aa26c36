"""What differs between two recipes or outputs, and what follows from it."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from pipeline.digest import file_digest
from pipeline.entry import Entry
from pipeline.errors import UserError, listed
from pipeline.graph import needs_of, stages_of
from pipeline.lazy import torch
from pipeline.manifest import TENSOR_FILES
from quantkiln.comparing.sides import Side
from quantkiln.compose.keys import flattened, settings_of
from quantkiln.showing.scores import scores_in

# By name, what differs: the value of the "old" side, of the "new" side, or of both.
Pairs = dict[str, dict[str, Any]]
Files = Mapping[str, Mapping[str, Entry]]  # each file's tensors by name

_PARTS_THAT_DIFFER = ("recipe", "keys", "stages", "bytes", "tensors", "values", "metrics")


def changes(old: Side, new: Side) -> dict[str, Any]:
    """Returns all that differs between the sides, as `diff --json` prints it."""
    if old.is_absent and new.is_absent:
        raise UserError("Neither side's recipe exists. Check the paths.")
    keys = _changed_keys(old, new)
    edited_stages = _edited_stages(old, new)
    inputs = _changed_inputs(old, new)
    code = _changed_code(old, new)
    stages = dict.fromkeys(inputs.values(), "input changed")
    stages |= edited_stages
    stages |= dict.fromkeys(code, "code changed")

    rerun = []
    if not new.is_absent:
        rerun = _rerun(new, stages, everything="seed" in keys or old.is_absent)
    sides = {"old": old, "new": new}
    result: dict[str, Any] = {
        "recipe": _fate_of_the_recipe(old, new),
        "keys": keys,
        "stages": stages,
        "inputs": list(map(str, inputs)),
        "code": list(dict.fromkeys(chain.from_iterable(code.values()))),
        "rerun": rerun,
        "size": {which: _bytes(side) for which, side in sides.items() if side.files is not None},
        "engines": {which: _loaders(side) for which, side in sides.items() if side.checkpoints},
        **_changed_results(old, new),
        "refused": {which: side.refusal for which, side in sides.items() if side.refusal},
        "remarks": list(dict.fromkeys(side.remark for side in (old, new) if side.remark)),
    }
    result["different"] = any(result[part] for part in _PARTS_THAT_DIFFER)

    if old.manifest and new.manifest:
        changed_files = _pairs(old.manifest.files, new.manifest.files)
        small_files = [name for name in changed_files if not name.endswith(TENSOR_FILES)]
        if small_files:
            result["remarks"].append(f"These files differ too: {listed(small_files, 'and')}.")
            result["different"] = True
        if remark := _why_not_ranked(old.manifest.metrics, new.manifest.metrics):
            result["remarks"].append(remark)
    return result


def _fate_of_the_recipe(old: Side, new: Side) -> str | None:
    if old.is_absent:
        return "new"
    if new.is_absent:
        return "deleted"
    return None


def _changed_keys(old: Side, new: Side) -> Pairs:
    keys = _pairs(settings_of(old.config), settings_of(new.config))
    if old.is_absent:
        keys = {key: pair for key, pair in keys.items() if "new" in pair}
    keys.pop("output", None)  # where a result lies is no part of it
    return keys


def _edited_stages(old: Side, new: Side) -> dict[str, str]:
    """Says of each stage whose config differs whether it was changed, added or removed."""
    stages = {}
    for name, pair in _pairs(stages_of(old.config), stages_of(new.config)).items():
        if "old" not in pair:
            stages[name] = "added"
        elif "new" not in pair:
            stages[name] = "removed"
        else:
            stages[name] = "changed"
    return stages


def _changed_code(old: Side, new: Side) -> dict[str, list[str]]:
    """Returns the user's modules that differ, for each stage that both sides have."""
    modules = {}
    for stage, pair in _pairs(old.code, new.code).items():
        if "old" in pair and "new" in pair:
            modules[stage] = list(_pairs(pair["old"], pair["new"]))
    return modules


def _changed_results(old: Side, new: Side) -> dict[str, Any]:
    """Compares the files' sizes, the tensors and the metrics, as far as both sides have them."""
    result: dict[str, Any] = {"bytes": {}, "tensors": {}, "values": [], "metrics": {}}
    if old.files is None or new.files is None:
        return result
    result["bytes"] = _pairs(_file_sizes(old.files), _file_sizes(new.files))
    if not (old.is_guessed or new.is_guessed):
        result["tensors"] = _pairs(_descriptions(old.files), _descriptions(new.files))
    if old.manifest and new.manifest:
        result["values"] = _other_values(old.files, new.files)
        result["metrics"] = _pairs(_numbers(old.manifest.metrics), _numbers(new.manifest.metrics))
    return result


def _why_not_ranked(old_metrics: Mapping[str, Any], new_metrics: Mapping[str, Any]) -> str | None:
    before = scores_in(old_metrics).get("")
    after = scores_in(new_metrics).get("")
    if not (before and after) or before.compares_with(after):
        return None
    is_same_text = before.text.digest == after.text.digest
    how = "against different models" if is_same_text else "on different text"
    return f"The metrics were taken {how}, and cannot be ranked."


def _changed_inputs(old: Side, new: Side) -> dict[Path, str]:
    """Returns the input files that differ, each with the stage that reads it."""
    if not any(side.manifest or side.tree.revision for side in (old, new)):
        return {}  # two recipes on disk read the very same files
    changed = {}
    for path in sorted(old.inputs.keys() & new.inputs.keys()):
        if _content_differs(old, new, path):
            changed[path] = new.inputs[path]

    # If a stage is the same on both sides and only one reads a file, a folder gained or lost it.
    new_specs = stages_of(new.config)
    same_stages = set()
    for name, spec in stages_of(old.config).items():
        if new_specs.get(name) == spec:
            same_stages.add(name)
    same_readers = same_stages & set(old.inputs.values()) & set(new.inputs.values())
    readers = old.inputs | new.inputs
    for path in sorted(old.inputs.keys() ^ new.inputs.keys()):
        if readers[path] in same_readers:
            changed[path] = readers[path]
    return changed


def _content_differs(old: Side, new: Side, path: Path) -> bool:
    before = _past_digest(old, path)
    after = _past_digest(new, path)
    if not before and not after:
        return False  # both read the file on disk, so it need not be hashed
    return (before or _digest_on_disk(path)) != (after or _digest_on_disk(path))


def _past_digest(side: Side, path: Path) -> str | None:
    """Returns the file's digest in a manifest or a revision. None stands for the file on disk."""
    if digest := side.recorded.get(path):
        return digest
    if side.tree.revision and side.tree.listing(path):
        return side.tree.digest(path)
    return None


def _digest_on_disk(path: Path) -> str | None:
    return file_digest(path) if path.is_file() else None


def _bytes(side: Side) -> int:
    return sum(_file_sizes(side.files or {}).values())


def _file_sizes(files: Files) -> dict[str, int]:
    sizes = {}
    for name, tensors in files.items():
        sizes[name] = sum(entry.nbytes for entry in tensors.values())
    return sizes


def _descriptions(files: Files) -> dict[str, str]:
    return {name: entry.describe() for name, entry in _by_name(files).items()}


def _loaders(side: Side) -> list[str]:
    """Lists the engines that load any of the side's checkpoints."""
    from stages.engines.verdict import loaders

    names: set[str] = set()
    for facts in side.checkpoints.values():
        names.update(loaders(facts["engines"]))
    return sorted(names)


def _pairs(old: Mapping[str, Any], new: Mapping[str, Any]) -> Pairs:
    """Returns the keys that only one side has, or whose values differ."""
    pairs = {}
    for key in {**old, **new}:
        if key not in new:
            pairs[key] = {"old": old[key]}
        elif key not in old:
            pairs[key] = {"new": new[key]}
        elif old[key] != new[key]:
            pairs[key] = {"old": old[key], "new": new[key]}
    return pairs


def _rerun(new: Side, changed: Mapping[str, str], everything: bool) -> list[str]:
    """Lists the stages that would run again: the changed ones, and all that come after those."""
    specs = stages_of(new.config)
    stale = {name for name in specs if everything or name in changed}
    has_grown = True
    while has_grown:
        has_grown = False
        for name, spec in specs.items():
            if name not in stale and stale.intersection(needs_of(spec)):
                stale.add(name)
                has_grown = True
    running = stale - new.idle
    return [name for name in specs if name in running]


def _by_name(files: Files) -> dict[str, Entry]:
    """Joins the files' tensors. The first file that has a name stands for all: ranks are alike."""
    entries: dict[str, Entry] = {}
    for tensors in reversed(list(files.values())):
        entries.update(tensors)
    return entries


def _other_values(old: Files, new: Files) -> list[str]:
    """Lists the tensors that have the same shape and dtype on both sides, and other bytes."""

    def raw(entry: Entry) -> torch.Tensor:
        return entry.read().flatten().view(torch.uint8)

    in_any_file = _by_name(old)
    differing = []
    for file, tensors in new.items():
        for name, entry in tensors.items():
            before = old.get(file, {}).get(name) or in_any_file.get(name)
            if not before or before.describe() != entry.describe():
                continue
            if not torch.equal(raw(before), raw(entry)):
                differing.append(name)
    return list(dict.fromkeys(differing))


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in flattened(metrics).items() if isinstance(value, float)}
