"""What a vision tower makes of the samples' pictures. It runs once for each, whichever passes then walk the sample."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pipeline.cache import CachedResult, Part
from pipeline.context import Context
from pipeline.digest import hasher
from pipeline.pull import pull
from pipeline.store import Store
from pipeline.work import Cost, Work
from stages.data.samples import Pictures, Samples
from stages.models.model import Model, model_of
from stages.passes.duration import Duration
from stages.passes.footprint import Footprint, budget_for
from stages.runtime.hidden_states import bytes_of
from stages.runtime.seen import Seen

_NOT_COMPUTING = (
    "text_config",
    "dtype",
    "transformers_version",
    "tie_word_embeddings",
    "_name_or_path",
)


@dataclass(frozen=True)
class TowerOutputs:
    parts: Mapping[str, Part]  # by the digest of a sample's pictures

    def by_batch(self, samples: Samples, ctx: Context) -> dict[int, Callable[[], Seen]]:
        """For this process's batches that have pictures. Each is read when it is called."""
        drawn = samples.drawn.result()
        readers: dict[int, Callable[[], Seen]] = {}
        for number, places in samples.members(ctx).items():
            if pictures := drawn[places[0]].pictures:
                readers[number] = partial(self._read, pictures)
        return readers

    def _read(self, pictures: Pictures) -> Seen:
        part = self.parts[pictures.digest]
        return Seen({name: entry.read() for name, entry in part.tensors.items()}, part.notes)


def tower_outputs(store: Store, ctx: Context, samples: Samples) -> Work[TowerOutputs]:
    """They are cached by the tower's own weights, so a model and its quantized forms share them."""
    model = model_of(store)

    def compute() -> TowerOutputs:
        pictured = (sample.pictures for sample in samples.drawn.result())
        wanted = {pictures.digest: pictures for pictures in pictured if pictures}
        if not wanted:
            return TowerOutputs({})
        with (
            ctx.only_after(None)
            .key("pictures", _settings_of_tower(model))
            .opened(_digest_of_tower(store)) as cached
        ):
            parts = {name: part for name in wanted if (part := cached.get(name))}
            if missing := [pictures for name, pictures in wanted.items() if name not in parts]:
                parts |= _looked_at(missing, store, ctx, cached)
        return TowerOutputs(parts)

    cost = Cost()
    if samples.pictures.count:
        cost = Footprint(ctx, model, samples).tower(seconds=Duration(ctx, model, samples).tower)
    key = ctx.only_after(None).key("pictures", model.folder)
    return Work(
        "pictures", compute, samples.drawn, cost=cost, key=partial(key.outline, samples.options)
    )


def _settings_of_tower(model: Model) -> object:
    """Without what a checkpoint of the same tower may say otherwise."""

    def computing(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if key not in _NOT_COMPUTING}

    whole = model.live_config().to_dict()
    return computing(whole | {"vision_config": computing(whole["vision_config"])})


def _digest_of_tower(store: Store) -> str:
    digest = hasher()
    for weight in pull([store[info.weight] for info in model_of(store).table.stacks["tower"]]):
        digest.update(bytes_of(weight))
    return digest.hexdigest()


def _looked_at(
    missing: list[Pictures], store: Store, ctx: Context, cached: CachedResult
) -> dict[str, Part]:
    """In each round, every process takes one sample."""
    from stages.runtime.runner import Runner

    runner, peers = Runner(store, budget_for(ctx)), ctx.peers
    parts: dict[str, Part] = {}
    with ctx.progress.track("pictures", len(missing)) as advance:
        for first in range(0, len(missing), peers.count):
            together = missing[first : first + peers.count]
            own = {
                pictures.digest: runner.look_at(pictures.inputs())
                for pictures in peers.share(together)
            }
            for share in peers.gather(own):
                parts |= {
                    name: cached.put(name, seen.tensors, seen.features)
                    for name, seen in share.items()
                }
            advance(len(together))
    return parts
