"""Writes a checkpoint of any format, and records what it is and which engines load it."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from functools import cache, partial

from pipeline.errors import UserError, listed
from pipeline.files import json_bytes
from pipeline.store import Store
from pipeline.tensorfile import dtype_name
from pipeline.text import Text
from stages.data.samples import samples_behind
from stages.engines import ENGINES
from stages.engines.transformers import guard
from stages.engines.verdict import UNKNOWN, Judge, Verdicts, answering, loaders, with_flags
from stages.formats.checkpoint import FORMATS
from stages.formats.format import Destination, Format
from stages.models.model import RANK_SHAPES, refuse_mismatch
from stages.models.provenance import provenance_of, record

_KINDS = {kind.name: kind for kind in FORMATS}


def check_held(format: Format, store: Store) -> None:
    """Refuses a store that belies its config, or that the format cannot hold, and names the formats that can."""
    refuse_mismatch(store)
    if not RANK_SHAPES.get(store) and (refusal := _refusal(format, store)):
        others = [
            f"export={name}" for name in _KINDS if name != format.name and _would_hold(store, name)
        ]
        raise UserError(f"{refusal} {listed(others, 'and')} would hold it." if others else refusal)


def write_checkpoint(format: Format, store: Store, to: Destination, engine: str | None) -> Verdicts:
    """What `engine` would refuse or misread is refused or, without one, what the usual engine would misread."""
    check_held(format, store)
    if not (written := format.write(store, to)):
        return {}
    ctx, model = to.ctx, written.model
    judge = Judge(written, cache(partial(_would_hold, written.store)), ctx.warn)
    verdicts = judge.of_named(engine) if engine else judge.of_all(format.usual_engine)
    ctx.report.as_stored |= {store[name]: entry for name, entry in format.as_stored(store).items()}
    for name, path in model.companions.items():
        ctx.save(to.path(name), path)
    if written.config:
        ctx.save(to.path("config.json"), json_bytes({**written.config, **guard(written)}))
    ctx.report.checkpoints[to.path(".")] = facts = {
        "format": format.name,
        "dtype": dtype_name(model.dtype),
        "parameters": format.parameters(written.store),
        "tp": written.layout.tp,
        **({"gpu_arch": written.gpu_arch} if written.gpu_arch else {}),
        **asdict(format.kv_size(written.store)),
        **({"expert_bytes": written.expert_bytes} if written.expert_bytes else {}),
        "engines": verdicts,
        "provenance": asdict(provenance_of(written.store)),
    }
    _record_texts(
        written.store
    )  # which pictures are drawn depends on what the checkpoint has left out
    facts["provenance"] = asdict(provenance_of(written.store))
    likely = loaders(verdicts) or answering(verdicts, UNKNOWN)
    for name in sorted(likely, key=lambda name: name != format.usual_engine)[:1]:
        command = with_flags(ENGINES[name].command(written), verdicts[name])
        place = shlex.quote(str(ctx.settings.output / to.folder))
        ctx.report.commands.append(Text(command.replace("DIR", place), command.replace("DIR", ".")))
    return verdicts


def _record_texts(store: Store) -> None:
    """Those that the tensors depend on."""
    if samples := samples_behind(store):
        done = provenance_of(store)
        record(store, texts=tuple(dict.fromkeys([*done.texts, *samples.names])))
        record(store, pictures=max(done.pictures, samples.pictures.count))


def _refusal(format: Format, store: Store) -> str | None:
    try:
        format.check(store)
    except UserError as error:
        return str(error)
    return None


def _would_hold(store: Store, name: str) -> bool:
    return not _refusal(_KINDS[name](), store)
