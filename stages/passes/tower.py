"""What a vision tower makes of the samples' pictures. It runs once for each, for all passes."""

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

# Keys of a config that do not change what its tower computes.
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
        """A function that reads the tower's output, for each local batch that has pictures."""
        drawn = samples.drawn.result()
        readers: dict[int, Callable[[], Seen]] = {}
        for number, places in samples.members(ctx).items():
            if pictures := drawn[places[0]].pictures:  # such a sample is a batch by itself
                readers[number] = partial(self._read, pictures)
        return readers

    def _read(self, pictures: Pictures) -> Seen:
        part = self.parts[pictures.digest]
        return Seen({name: entry.read() for name, entry in part.tensors.items()}, part.notes)


def tower_outputs(store: Store, ctx: Context, samples: Samples) -> Work[TowerOutputs]:
    """Plans the tower's pass over the samples.

    Its outputs are cached by the tower's own weights, so a model and its quantized forms share
    them.
    """
    model = model_of(store)

    def compute() -> TowerOutputs:
        wanted: dict[str, Pictures] = {}
        for sample in samples.drawn.result():
            if sample.pictures:
                wanted[sample.pictures.digest] = sample.pictures
        if not wanted:
            return TowerOutputs({})
        cache_key = ctx.only_after(None).key("pictures", _settings_of_tower(model))
        with cache_key.opened(_digest_of_tower(store)) as cached:
            parts = {}
            missing = []
            for digest, pictures in wanted.items():
                if part := cached.get(digest):
                    parts[digest] = part
                else:
                    missing.append(pictures)
            if missing:
                parts |= _run_tower(missing, store, ctx, cached)
        return TowerOutputs(parts)

    cost = Cost()
    if samples.pictures.count:
        duration = Duration(ctx, model, samples)
        cost = Footprint(ctx, model, samples).tower(seconds=duration.tower)
    # A plan reads no weights, so it knows this work by the model's folder.
    key = ctx.only_after(None).key("pictures", model.folder)
    outline = partial(key.outline, samples.options)
    return Work("pictures", compute, samples.drawn, cost=cost, key=outline)


def _settings_of_tower(model: Model) -> object:
    """The model's config, without what another checkpoint of the same tower may say otherwise."""

    def computing(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if key not in _NOT_COMPUTING}

    config = computing(model.live_config().to_dict())
    config["vision_config"] = computing(config["vision_config"])
    return config


def _digest_of_tower(store: Store) -> str:
    entries = [store[info.weight] for info in model_of(store).table.stacks["tower"]]
    digest = hasher()
    for weight in pull(entries):
        digest.update(bytes_of(weight))
    return digest.hexdigest()


def _run_tower(
    missing: list[Pictures], store: Store, ctx: Context, cached: CachedResult
) -> dict[str, Part]:
    """Computes and caches the tower's outputs. In each round, every process takes one sample."""
    from stages.runtime.runner import Runner

    runner = Runner(store, budget_for(ctx))
    peers = ctx.peers
    parts: dict[str, Part] = {}
    with ctx.progress.track("pictures", len(missing)) as advance:
        for first in range(0, len(missing), peers.count):
            together = missing[first : first + peers.count]
            local = {}
            for pictures in peers.share(together):
                local[pictures.digest] = runner.look_at(pictures.inputs())
            for share in peers.gather(local):
                for digest, seen in share.items():
                    parts[digest] = cached.put(digest, seen.tensors, seen.features)
            advance(len(together))
    return parts
