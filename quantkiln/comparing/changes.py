"""What differs between two recipes or outputs, and what follows from it."""

from __future__ import annotations

from collections.abc import Mapping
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


def changes(old: Side, new: Side) -> dict[str, Any]:
    if old.is_absent and new.is_absent:
        raise UserError("Neither side's recipe exists. Check the paths.")
    keys = _pairs(settings_of(old.config), settings_of(new.config))
    keys = {key: pair for key, pair in keys.items() if not (old.is_absent and "new" not in pair)}
    keys.pop("output", None)  # where a result lies is no part of it
    stages = {
        name: "changed" if len(pair) == 2 else "added" if "new" in pair else "removed"
        for name, pair in _pairs(stages_of(old.config), stages_of(new.config)).items()
    }
    inputs = _changed_inputs(old, new)
    code = {
        name: list(_pairs(*pair.values()))
        for name, pair in _pairs(old.code, new.code).items()
        if len(pair) == 2
    }
    stages = (
        dict.fromkeys(inputs.values(), "input changed")
        | stages
        | dict.fromkeys(code, "code changed")
    )
    result: dict[str, Any] = {
        "recipe": "new" if old.is_absent else "deleted" if new.is_absent else None,
        "keys": keys,
        "stages": stages,
        "inputs": list(map(str, inputs)),
        "code": list(dict.fromkeys(file for files in code.values() for file in files)),
        "rerun": [] if new.is_absent else _rerun(new, stages, "seed" in keys or old.is_absent),
        "size": {
            which: _bytes(each)
            for which, each in (("old", old), ("new", new))
            if each.files is not None
        },
        "engines": {
            which: _takers(each) for which, each in (("old", old), ("new", new)) if each.checkpoints
        },
    }
    result |= {"bytes": {}, "tensors": {}, "values": [], "metrics": {}}
    if old.files is not None and new.files is not None:
        result["bytes"] = _pairs(
            *(
                {name: sum(e.nbytes for e in each.values()) for name, each in s.items()}
                for s in (old.files, new.files)
            )
        )
        result["tensors"] = _pairs(
            *(
                {name: entry.describe() for name, entry in _by_name(files).items()}
                for files in (old.files, new.files)
            )
        )
        if old.is_guessed or new.is_guessed:
            result["tensors"] = {}
        if old.manifest and new.manifest:
            result["values"] = _other_values(old.files, new.files)
            result["metrics"] = _pairs(
                *(_numbers(manifest.metrics) for manifest in (old.manifest, new.manifest))
            )
    result["refused"] = {
        which: each.refusal for which, each in (("old", old), ("new", new)) if each.refusal
    }
    result["remarks"] = list(dict.fromkeys(each.remark for each in (old, new) if each.remark))
    result["different"] = any(
        result[part]
        for part in ("recipe", "keys", "stages", "bytes", "tensors", "values", "metrics")
    )
    if old.manifest and new.manifest:
        small = [
            name
            for name in _pairs(old.manifest.files, new.manifest.files)
            if not name.endswith(TENSOR_FILES)
        ]
        if small:
            result["remarks"].append(f"These files differ too: {listed(small, 'and')}.")
        before, after = (scores_in(side.metrics).get("") for side in (old.manifest, new.manifest))
        if before and after and not before.compares_with(after):
            how = (
                "on different text"
                if before.text.digest != after.text.digest
                else "against different models"
            )
            result["remarks"].append(f"The metrics were taken {how}, and cannot be ranked.")
        result["different"] |= bool(small)
    return result


def _changed_inputs(old: Side, new: Side) -> dict[Path, str]:
    """Files that both sides read under one path, and that differ. Two recipes on disk read the very same."""
    if not any(each.manifest or each.tree.revision for each in (old, new)):
        return {}

    def version(each: Side, path: Path) -> str | None:
        """None for the file on disk, which is not read unless the other side has another."""
        return each.recorded.get(path) or (
            each.tree.digest(path) if each.tree.revision and each.tree.listing(path) else None
        )

    found: dict[Path, str] = {}
    for path in sorted(old.inputs.keys() & new.inputs.keys()):
        if any(versions := [version(each, path) for each in (old, new)]):
            before, after = (
                each or (file_digest(path) if path.is_file() else None) for each in versions
            )
            found |= {path: new.inputs[path]} if before != after else {}
    alike = {
        name
        for name, spec in stages_of(old.config).items()
        if stages_of(new.config).get(name) == spec
    }
    known = (
        {*old.inputs.values()} & {*new.inputs.values()} & alike
    )  # a folder that has gained or lost a file
    either = old.inputs | new.inputs
    return found | {
        path: either[path]
        for path in sorted(old.inputs.keys() ^ new.inputs.keys())
        if either[path] in known
    }


def _bytes(side: Side) -> int:
    return sum(
        entry.nbytes for tensors in (side.files or {}).values() for entry in tensors.values()
    )


def _takers(side: Side) -> list[str]:
    from stages.engines.verdict import loaders

    return sorted(
        {name for facts in side.checkpoints.values() for name in loaders(facts["engines"])}
    )


def _pairs(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    pairs = {
        key: {which: each[key] for which, each in (("old", old), ("new", new)) if key in each}
        for key in {**old, **new}
    }
    return {
        key: pair for key, pair in pairs.items() if len(pair) == 1 or pair["old"] != pair["new"]
    }


def _rerun(new: Side, changed: Mapping[str, str], everything: bool) -> list[str]:
    specs = stages_of(new.config)
    stale = {name for name in specs if everything or name in changed}
    while more := {
        name
        for name, spec in specs.items()
        if name not in stale and stale.intersection(needs_of(spec))
    }:
        stale |= more
    return [name for name in specs if name in stale - new.idle]


def _by_name(files: Mapping[str, Mapping[str, Entry]]) -> dict[str, Entry]:
    """The first file that has a name stands for all: ranks are alike."""
    return {
        name: entry for tensors in reversed(list(files.values())) for name, entry in tensors.items()
    }


def _other_values(
    old: Mapping[str, Mapping[str, Entry]], new: Mapping[str, Mapping[str, Entry]]
) -> list[str]:
    def raw(entry: Entry) -> torch.Tensor:
        return entry.read().flatten().view(torch.uint8)

    anywhere, differing = _by_name(old), dict[str, None]()
    for file, tensors in new.items():
        for name, entry in tensors.items():
            before = old.get(file, {}).get(name) or anywhere.get(name)
            if (
                before
                and before.describe() == entry.describe()
                and not torch.equal(raw(before), raw(entry))
            ):
                differing[name] = None
    return list(differing)


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in flattened(metrics).items() if isinstance(value, float)}
