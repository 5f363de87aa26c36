"""Writes a checkpoint of any format, and records what it is and which engines load it."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from functools import cache, partial
from typing import Any

from pipeline.errors import UserError, listed
from pipeline.files import json_bytes
from pipeline.store import Store
from pipeline.tensorfile import dtype_name
from pipeline.text import Text
from stages.data.samples import samples_behind
from stages.engines import ENGINES
from stages.engines.checkpoint_view import CheckpointView
from stages.engines.transformers import guard
from stages.engines.verdict import UNKNOWN, Judge, Verdicts, answering, loaders, with_flags
from stages.formats.checkpoint import FORMATS
from stages.formats.format import Destination, Format
from stages.models.model import RANK_SHAPES, refuse_mismatch
from stages.models.provenance import provenance_of, record

_KINDS = {kind.name: kind for kind in FORMATS}


def check_held(format: Format, store: Store) -> None:
    """Refuses a store that belies its config, or that the format cannot hold.

    The error names the formats that can hold it.
    """
    refuse_mismatch(store)
    # Such a store has only one rank's share. The shard stage has checked the whole model.
    if RANK_SHAPES.get(store):
        return
    refusal = _refusal(format, store)
    if not refusal:
        return
    holders = []
    for name in _KINDS:
        if name != format.name and _would_hold(store, name):
            holders.append(f"export={name}")
    if holders:
        raise UserError(f"{refusal} {listed(holders, 'and')} would hold it.")
    raise UserError(refusal)


def write_checkpoint(format: Format, store: Store, to: Destination, engine: str | None) -> Verdicts:
    """Declares a checkpoint's files, reports on it, and returns each engine's verdict.

    What `engine` would refuse or misread is refused. Without an engine, only what the format's
    usual one would misread is.
    """
    check_held(format, store)
    written = format.write(store, to)
    if not written:  # of several ranks, only the last reports on the checkpoint
        return {}
    ctx = to.ctx
    judge = Judge(written, cache(partial(_would_hold, written.store)), ctx.warn)
    verdicts = judge.of_named(engine) if engine else judge.of_all(format.usual_engine)
    # `evaluate` looks here, to score the values that the files hold.
    ctx.report.as_stored |= {store[name]: entry for name, entry in format.as_stored(store).items()}
    for name, path in written.model.companions.items():
        ctx.save(to.path(name), path)
    if written.config:
        # `guard` adds a key that stops transformers from loading files that it would misread.
        ctx.save(to.path("config.json"), json_bytes({**written.config, **guard(written)}))
    facts = _facts(format, written, verdicts)
    ctx.report.checkpoints[to.path(".")] = facts
    # Which pictures are drawn depends on what the checkpoint has left out. So the report must have
    # the provenance before the texts are recorded, and gets it again with them.
    _record_texts(written.store)
    facts["provenance"] = asdict(provenance_of(written.store))
    _suggest_command(format, written, verdicts, to)
    return verdicts


def _facts(format: Format, written: CheckpointView, verdicts: Verdicts) -> dict[str, Any]:
    """What the manifest says of a checkpoint."""
    facts: dict[str, Any] = {
        "format": format.name,
        "dtype": dtype_name(written.model.dtype),
        "parameters": format.parameters(written.store),
        "tp": written.layout.tp,
    }
    if written.gpu_arch:
        facts["gpu_arch"] = written.gpu_arch
    facts |= asdict(format.kv_size(written.store))
    if written.expert_bytes:
        facts["expert_bytes"] = written.expert_bytes
    facts["engines"] = verdicts
    facts["provenance"] = asdict(provenance_of(written.store))
    return facts


def _suggest_command(
    format: Format, written: CheckpointView, verdicts: Verdicts, to: Destination
) -> None:
    """Reports how to start an engine that is likely to load it, the usual one if possible."""
    likely = list(loaders(verdicts) or answering(verdicts, UNKNOWN))
    if not likely:
        return
    engine = format.usual_engine if format.usual_engine in likely else likely[0]
    command = with_flags(ENGINES[engine].command(written), verdicts[engine])
    place = shlex.quote(str(to.ctx.settings.output / to.folder))
    # An engine's command has the placeholder DIR for the checkpoint's folder.
    for_user = command.replace("DIR", place)
    for_public = command.replace("DIR", ".")
    to.ctx.report.commands.append(Text(for_user, for_public))


def _record_texts(store: Store) -> None:
    """Records the texts and the number of pictures that the tensors depend on."""
    if samples := samples_behind(store):
        provenance = provenance_of(store)
        record(store, texts=tuple(dict.fromkeys([*provenance.texts, *samples.names])))
        record(store, pictures=max(provenance.pictures, samples.pictures.count))


def _refusal(format: Format, store: Store) -> str | None:
    """Why the format cannot hold the store, or None if it can."""
    try:
        format.check(store)
    except UserError as error:
        return str(error)
    return None


def _would_hold(store: Store, name: str) -> bool:
    return not _refusal(_KINDS[name](), store)
