"""The options that a format and its engines leave for one model, and the best choice among them under a size."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from pipeline.context import Context
from pipeline.errors import UserError
from pipeline.store import Store
from pipeline.work import Work
from stages.data.samples import SAMPLES
from stages.engines import ENGINES
from stages.engines.names import form_of, kind_of
from stages.engines.verdict import loaders
from stages.formats.format import Destination, Format
from stages.formats.writing import write_checkpoint
from stages.models.model import MODEL, is_tied, model_of
from stages.models.sharding import Parallel
from stages.models.table import WeightInfo
from stages.numerics.efforts import Part
from stages.numerics.grids import Encoding, Grid
from stages.numerics.knapsack import cheapest, undominated
from stages.passes.sensitivity import Gradients
from stages.passes.statistics import Peaks
from stages.schemes.kv_cache import KvCache
from stages.schemes.menu import Choice, Menu, Unit
from stages.schemes.selection import weight_count
from stages.schemes.solved_weights import FLOAT_MODEL, FloatModel
from stages.sources.companions import is_imatrix

Costs = Mapping[str, Sequence[float]]  # by unit's pattern: the KL for each of its options


@dataclass(frozen=True)
class Search:
    store: Store  # the float model
    ctx: Context
    format: Format
    menu: Menu
    kv: KvCache
    parallel: Parallel
    engine: str | None
    excluded: Collection[WeightInfo]
    parts: Collection[Part]  # of the solver's method

    @cached_property
    def options(self) -> dict[Unit, list[Encoding | None]]:
        """What the named engine is known to load or, without one, each engine that loads the usual 4 bits."""
        menu, model = self.menu, model_of(self.store)
        units = [
            u
            for u in menu.units(self.store)
            if u.weights[0] not in self.excluded and any(map(u.fits, menu.encodings))
        ]
        if not menu.may_keep_tables_float:  # its engines take all that it holds
            return {unit: _offered(unit, [*filter(unit.fits, menu.encodings)]) for unit in units}
        kinds = {info: kind_of(stored) for stored in model.table.stored for info in stored.weights}
        layers = [unit for unit in units if unit.weights[0].layer is not None]
        four_bits = [each for each in menu.encodings if each.grid == Grid("int", 4)]
        usual: dict[Unit, Encoding] = {
            u: next(filter(u.fits, [*four_bits[:0:-1], four_bits[0]])) for u in layers
        }
        readers = set(self._loaders(usual))

        @cache
        def knows(engine: str, kind: str, encoding: Encoding) -> bool:
            return ENGINES[engine].knows(self.format.name, kind, form_of(encoding), model.text_type)

        def is_known(unit: Unit, encoding: Encoding) -> bool:
            return unit.fits(encoding) and all(
                knows(name, kinds[unit.weights[0]], encoding) for name in readers
            )

        def loading(some: Sequence[Unit], encoding: Encoding) -> set[str]:
            """Limits depend on shapes and on the other layers, which only planning the files tells."""
            try:
                changes = {unit: encoding for unit in some if is_known(unit, encoding)}
                return readers.intersection(self._loaders(usual | changes)) if changes else set()
            except UserError:
                return set()

        if not readers:  # nothing is known, so all that is offered is the usual
            return {unit: [each] for unit, each in usual.items()}
        allowed = [each for each in menu.encodings if loading(layers, each) == readers]
        if len(experts := [unit for unit in layers if unit.weights[0].kind == "expert"]) > 1:
            if mixing := loading(experts[:1], replace(usual[experts[0]], grid=Grid("int", 8))):
                readers = mixing
            else:
                together = Unit(
                    "*.experts.*", tuple(members for unit in experts for members in unit.sets)
                )
                layers = [*(unit for unit in layers if unit not in experts), together]
        found: dict[Unit, list[Encoding | None]] = {
            unit: [each for each in allowed if is_known(unit, each)] or [usual[unit]]
            for unit in layers
        }
        tables = [
            unit for unit in units if unit not in usual and loading([unit], four_bits[0]) == readers
        ]
        return found | {
            unit: [None, *(each for each in allowed if is_known(unit, each))] for unit in tables
        }

    def _on_trial(self, floats: Store, choice: Choice) -> tuple[Store, Destination]:
        """Ready to be written. No weight is read."""
        store, ctx = floats.copy(), self.ctx.on_trial()
        FLOAT_MODEL.set(store, FloatModel(floats, ctx))
        sets = {
            some: each
            for unit, each in choice.items()
            if each
            for some in unit.sets
            if some[0].weight in store
        }
        store |= self.menu.plain.quantize(store.copy(), ctx, sets)
        self.kv.apply(store, lambda: Peaks(attention=True).plan(floats, ctx))
        self.format.shard(store, ctx, self.parallel)
        return store, Destination(ctx, ".")

    @cached_property
    def _with_one_expert(self) -> Store:
        model = model_of(self.store)
        table = model.table.with_one_expert()
        others = model.table.shapes.keys() - table.shapes.keys()
        store = Store(
            {name: entry for name, entry in self.store.items() if name not in others},
            self.store.facts,
        )
        MODEL.set(store, replace(model, table=table))
        return store

    def _loaders(self, choice: Choice) -> list[str]:
        """The engines that are known to load it."""
        return loaders(
            write_checkpoint(
                self.format, *self._on_trial(self._with_one_expert, choice), self.engine
            )
        )

    def size_of(self, choice: Choice) -> int:
        """Of the weight files, to the byte."""
        store, to = self._on_trial(self.store, choice)
        self.format.write(store, to)
        files = to.ctx.outputs.tensor_files
        return sum(file.container.size for name, file in files.items() if not is_imatrix(name))

    @cached_property
    def smallest(self) -> int:
        return self.size_of(self._within(self.guessed_costs, 0))

    def likely_best(self, costs: Costs, limit: float) -> Choice:
        """By arithmetic, as if headers and what stays float took the same room as in the smallest checkpoint."""
        return self._within(costs, limit - self.smallest + self._bytes(self._within(costs, 0)))

    def best(self, costs: Costs, limit: float) -> Choice:
        choice = self.likely_best(costs, limit)
        while (excess := self.size_of(choice) - limit) > 0:
            choice = self._within(costs, self._bytes(choice) - excess)
        return choice

    def smallest_under(self, costs: Costs, kl: float) -> Choice:
        """Whose predicted KL is at most that or, if none's is, the most accurate."""
        low, high = (self._bytes(self._within(costs, room)) for room in (0, math.inf))
        while high - low > high // 2000:
            middle = (low + high) // 2
            low, high = (
                (low, middle)
                if self.predicted(costs, self._within(costs, middle)) <= kl
                else (middle + 1, high)
            )
        return self._within(costs, high)

    def spanning(self, costs: Costs, least_kl: float, most_kl: float) -> list[Choice]:
        """A few choices that, among them, give each unit every option that a KL in that range may call for."""
        ends = self.smallest_under(costs, most_kl), self.smallest_under(costs, least_kl)
        likely = {}
        for unit, options in self.options.items():
            sizes = [self._bytes({unit: option}) for option in options]
            smallest, largest = sorted(self._bytes({unit: end[unit]}) for end in ends)
            worthwhile = [
                options[index]
                for index in undominated(list(zip(sizes, costs[unit.pattern], strict=True)))
            ]
            likely[unit] = [
                option
                for option in worthwhile
                if smallest <= self._bytes({unit: option}) <= largest
            ]
        count = max(map(len, likely.values()))
        return [
            {unit: own[number % len(own)] for unit, own in likely.items()}
            for number in range(count)
        ]

    def predicted(self, costs: Costs, choice: Choice) -> float:
        return sum(
            costs[unit.pattern][self.options[unit].index(each)] for unit, each in choice.items()
        )

    @cached_property
    def guessed_costs(self) -> Costs:
        """For a plan: as if all weights mattered alike."""
        costs = {}
        for unit, options in self.options.items():
            count = weight_count(unit.sets)
            costs[unit.pattern] = [
                count * 4 ** (-8 * self._bytes({unit: each}) / count) for each in options
            ]
        return costs

    def measured_costs(self, on: Search | None = None) -> Work[Costs]:
        """With `on`, from the weights and the sensitivity of that form of the model."""
        store, ctx, table = (on or self).store, (on or self).ctx, model_of(self.store).table
        known, samples = Gradients().plan(store, ctx), SAMPLES.require(store)

        def of(unit: Unit, options: Sequence[Encoding | None]) -> list[float]:
            from stages.passes.rounding_costs import rounding_costs

            if len(options) == 1 and not unit.is_measured:
                return [0.0]
            is_head_too = unit.weights == [table.embedding] and is_tied(self.store)
            infos = [*unit.weights, *([table.head] if is_head_too and table.head else [])]
            costs = iter(
                rounding_costs(
                    store, known.result(), infos, [each for each in options if each], self.parts
                )
            )
            return [next(costs) if each else 0.0 for each in options]

        def measure() -> Costs:
            asked = [(unit.pattern, options) for unit, options in self.options.items()]
            with ctx.key("costs", asked, "rows" in self.parts, is_tied(self.store)).opened(
                samples.digest()
            ) as cached:
                if not (part := cached.get("costs")):
                    part = cached.put(
                        "costs",
                        {},
                        {unit.pattern: of(unit, each) for unit, each in self.options.items()},
                    )
            return dict(part.notes)

        return Work("costs", measure, known)

    def _within(self, costs: Costs, room: float) -> Choice:
        items = [
            [
                (self._bytes({unit: each}), cost)
                for each, cost in zip(options, costs[unit.pattern], strict=True)
            ]
            for unit, options in self.options.items()
        ]
        chosen = cheapest(items, room)
        return {
            unit: options[index]
            for (unit, options), index in zip(self.options.items(), chosen, strict=True)
        }

    def _bytes(self, choice: Choice) -> int:
        width = model_of(self.store).dtype.itemsize
        return sum(
            count * (self.menu.bytes_of(each, shape, width) if each else math.prod(shape) * width)
            for unit, each in choice.items()
            for shape, count in unit.shapes.items()
        )


def _offered(unit: Unit, fitting: Sequence[Encoding]) -> list[Encoding | None]:
    """What cannot be measured gets the finest encoding or, if it is a table and so large, the finest under 8 bits."""
    if unit.is_measured:
        return [*fitting]
    return [
        [each for each in fitting if each.grid.bits < 8 or unit.weights[0].kind != "embedding"][-1]
    ]
