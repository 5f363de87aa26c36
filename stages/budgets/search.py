"""The options that a format and its engines leave for a model, and the best choice of a size.

A `Unit` is the weights that get one encoding together. Its *options* are the encodings that it may
get, and a `Choice` gives each unit one. An option's *cost* is the KL that it is predicted to add.
Costs are taken to add up, so choosing under a size is a knapsack problem.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from stages.models.table import FusedSet, Table, WeightInfo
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
Options = dict[Unit, list[Encoding | None]]  # None is float

_INT4 = Grid("int", 4)
_INT8 = Grid("int", 8)
_SIZE_STEPS = 2000  # a search for a size ends within one part in this many


@dataclass(frozen=True)
class Search:
    """Chooses an encoding for each unit of one form of a model, by the units' bytes and costs.

    The forms of a model differ in how it is rotated, and so in whether its head is tied.
    """

    store: Store  # the float model
    ctx: Context
    format: Format
    menu: Menu
    kv: KvCache
    parallel: Parallel
    engine: str | None
    excluded: Collection[WeightInfo]
    parts: Collection[Part]  # of the solver's method
    _sizes: dict[Hashable, int] = field(default_factory=dict, init=False)  # what `size_of` gave

    @cached_property
    def options(self) -> Options:
        """The encodings that each unit may get.

        They are those that the named engine is known to load or, without one, that every engine
        is known to load which loads the usual 4 bits.
        """
        units = []
        for unit in self.menu.units(self.store):
            if unit.weights[0] not in self.excluded and self._fitting(unit):
                units.append(unit)
        if self.menu.may_keep_tables_float:
            # This is the menu of integers, for the Hugging Face formats.
            return self._loadable_options(units)
        # This format's engines take all that it holds.
        return {unit: _offered(unit, self._fitting(unit)) for unit in units}

    def _fitting(self, unit: Unit) -> list[Encoding]:
        """The menu's encodings whose groups divide the unit's rows."""
        return [encoding for encoding in self.menu.encodings if unit.fits(encoding)]

    def _loadable_options(self, units: Sequence[Unit]) -> Options:
        """The options in a format whose engines load only some of what it holds.

        The *usual* choice is INT4 in every layer, with the embedding and the head (the *tables*)
        left float. The *readers* are the engines that load it. An encoding is offered only if
        they all still load the model with it.
        """
        model = model_of(self.store)
        kinds = _kinds_of(model.table)
        layers = [unit for unit in units if unit.weights[0].layer is not None]
        tables = [unit for unit in units if unit.weights[0].layer is None]
        four_bits = [encoding for encoding in self.menu.encodings if encoding.grid == _INT4]
        usual = {unit: _usual_encoding(unit, four_bits) for unit in layers}
        readers = set(self._loaders(usual))  # the engines that every option must load in
        if not readers:  # nothing is known, so all that is offered is the usual
            return {unit: [encoding] for unit, encoding in usual.items()}

        @cache
        def knows(engine: str, kind: str, encoding: Encoding) -> bool:
            return ENGINES[engine].knows(self.format.name, kind, form_of(encoding), model.text_type)

        def is_known(unit: Unit, encoding: Encoding) -> bool:
            """Whether it fits the unit, and all readers list it for that kind of layer."""
            if not unit.fits(encoding):
                return False
            return all(knows(engine, kinds[unit.weights[0]], encoding) for engine in readers)

        def readers_of(changed: Sequence[Unit], encoding: Encoding) -> set[str]:
            """The readers that still load the usual choice if these units get the encoding.

            Limits depend on shapes and on the other layers, which only planning the files tells.
            """
            try:
                changes = {unit: encoding for unit in changed if is_known(unit, encoding)}
                if not changes:
                    return set()
                return readers.intersection(self._loaders(usual | changes))
            except UserError:
                return set()

        allowed = [
            encoding for encoding in self.menu.encodings if readers_of(layers, encoding) == readers
        ]

        def known_for(unit: Unit) -> list[Encoding | None]:
            return [encoding for encoding in allowed if is_known(unit, encoding)]

        # Each layer's experts are a unit of their own only if some reader lets layers differ. INT8
        # in the first layer's experts tries that, and the readers that fail it are given up.
        experts = [unit for unit in layers if unit.weights[0].kind == "expert"]
        usual_of_experts = {}
        if len(experts) > 1:
            eight_bits = replace(usual[experts[0]], grid=_INT8)
            if mixing := readers_of(experts[:1], eight_bits):
                readers = mixing
            else:
                layers = [unit for unit in layers if unit not in experts]
                together = _as_one_unit(experts)
                layers.append(together)
                usual_of_experts[together] = usual[experts[0]]

        fallbacks = usual | usual_of_experts
        options = {unit: known_for(unit) or [fallbacks[unit]] for unit in layers}
        for table in tables:
            if readers_of([table], four_bits[0]) == readers:
                options[table] = [None, *known_for(table)]
        return options

    def _on_trial(self, floats: Store, choice: Choice) -> tuple[Store, Destination]:
        """Plans the store as a choice leaves it, ready to be written. No weight is read."""
        store = floats.copy()
        ctx = self.ctx.on_trial()
        FLOAT_MODEL.set(store, FloatModel(floats, ctx))
        sets = {}
        for unit, encoding in choice.items():
            for members in unit.sets:
                if encoding and members[0].weight in store:
                    sets[members] = encoding
        store |= self.menu.plain.quantize(store.copy(), ctx, sets)
        self.kv.apply(store, lambda: Peaks(attention=True).plan(floats, ctx))
        self.format.shard(store, ctx, self.parallel)
        return store, Destination(ctx, ".")

    @cached_property
    def _with_one_expert(self) -> Store:
        """The store in which one expert stands for all, which is enough to ask the engines."""
        model = model_of(self.store)
        table = model.table.with_one_expert()
        others = model.table.shapes.keys() - table.shapes.keys()
        kept = {name: entry for name, entry in self.store.items() if name not in others}
        store = Store(kept, self.store.facts)
        MODEL.set(store, replace(model, table=table))
        return store

    def _loaders(self, choice: Choice) -> list[str]:
        """The engines that are known to load a choice."""
        store, destination = self._on_trial(self._with_one_expert, choice)
        return loaders(write_checkpoint(self.format, store, destination, self.engine))

    def size_of(self, choice: Choice) -> int:
        """The size of a choice's weight files, to the byte. They are planned only once."""
        key = tuple(choice.items())
        if key not in self._sizes:
            self._sizes[key] = self._planned_size(choice)
        return self._sizes[key]

    def _planned_size(self, choice: Choice) -> int:
        store, destination = self._on_trial(self.store, choice)
        self.format.write(store, destination)
        files = destination.ctx.outputs.tensor_files
        return sum(file.container.size for name, file in files.items() if not is_imatrix(name))

    @cached_property
    def smallest(self) -> int:
        """The size of the smallest checkpoint that the options allow."""
        return self.size_of(self._within(self.guessed_costs, 0))

    def likely_best(self, costs: Costs, limit: float) -> Choice:
        """The most accurate choice that arithmetic says will fit in `limit` bytes.

        Headers and what stays float are taken to need as much as in the smallest checkpoint.
        """
        spare = limit - self.smallest
        least = self._bytes(self._within(costs, 0))
        return self._within(costs, spare + least)

    def best(self, costs: Costs, limit: float) -> Choice:
        """The most accurate choice whose files really fit in `limit` bytes.

        The caller must have refused a limit below `smallest`, or the loop would not end.
        """
        choice = self.likely_best(costs, limit)
        while self.size_of(choice) > limit:
            excess = self.size_of(choice) - limit
            choice = self._within(costs, self._bytes(choice) - excess)
        return choice

    def smallest_under(self, costs: Costs, kl: float) -> Choice:
        """The smallest choice with at most that predicted KL or, failing one, the most accurate."""
        low = self._bytes(self._within(costs, 0))
        high = self._bytes(self._within(costs, math.inf))
        while high - low > high // _SIZE_STEPS:
            middle = (low + high) // 2
            if self.predicted(costs, self._within(costs, middle)) <= kl:
                high = middle
            else:
                low = middle + 1
        return self._within(costs, high)

    def spanning(self, costs: Costs, least_kl: float, most_kl: float) -> list[Choice]:
        """A few choices that together give each unit every option that such a KL may call for.

        They are not meant to be used, only to name solutions that are worth computing ahead.
        """
        coarse = self.smallest_under(costs, most_kl)
        fine = self.smallest_under(costs, least_kl)
        likely: Options = {}
        for unit, options in self.options.items():
            smallest, largest = sorted(self._bytes({unit: end[unit]}) for end in (coarse, fine))
            offers = self._offers(unit, costs)
            likely[unit] = []
            for index in undominated(offers):
                size, _ = offers[index]
                if smallest <= size <= largest:
                    likely[unit].append(options[index])

        choices: list[Choice] = []
        for turn in range(max(map(len, likely.values()))):
            # A unit that has run out of options starts again with its first.
            choices.append({unit: options[turn % len(options)] for unit, options in likely.items()})
        return choices

    def predicted(self, costs: Costs, choice: Choice) -> float:
        """The KL of a choice, as the sum of its units' costs."""
        return sum(
            costs[unit.pattern][self.options[unit].index(option)] for unit, option in choice.items()
        )

    @cached_property
    def guessed_costs(self) -> Costs:
        """Costs for a plan, as if all weights mattered alike. Each bit quarters the error."""
        costs = {}
        for unit, options in self.options.items():
            count = weight_count(unit.sets)
            bits_per_weight = [8 * self._bytes({unit: option}) / count for option in options]
            costs[unit.pattern] = [count * 4**-bits for bits in bits_per_weight]
        return costs

    def measured_costs(self, on: Search | None = None) -> Work[Costs]:
        """Plans the measuring of each option's cost.

        With `on`, this search's options are costed with the weights and the sensitivity of that
        one's model. That gives an estimate without another pass for gradients.
        """
        measured = on or self
        store = measured.store
        ctx = measured.ctx
        table = model_of(self.store).table
        sensitivity = Gradients().plan(store, ctx)
        samples = SAMPLES.require(store)

        def costs_of(unit: Unit) -> list[float]:
            from stages.passes.rounding_costs import rounding_costs

            options = self.options[unit]
            if len(options) == 1 and not unit.is_measured:
                return [0.0]
            infos = list(unit.weights)
            if unit.weights == [table.embedding] and is_tied(self.store) and table.head:
                infos.append(table.head)
            encodings = [option for option in options if option]
            costs = iter(rounding_costs(store, sensitivity.result(), infos, encodings, self.parts))
            return [next(costs) if option else 0.0 for option in options]  # floats cost nothing

        def measure() -> Costs:
            asked = [(unit.pattern, options) for unit, options in self.options.items()]
            key = ctx.key("costs", asked, "rows" in self.parts, is_tied(self.store))
            with key.opened(samples.digest()) as cached:
                part = cached.get("costs")
                if not part:
                    costs = {unit.pattern: costs_of(unit) for unit in self.options}
                    part = cached.put("costs", {}, costs)
            return dict(part.notes)

        return Work("costs", measure, sensitivity)

    def _within(self, costs: Costs, room: float) -> Choice:
        """The choice of least cost whose units fit in `room` bytes or, if none does, the smallest.

        So a `room` of 0 asks for the smallest. The knapsack is solved greedily.
        """
        chosen = cheapest([self._offers(unit, costs) for unit in self.options], room)
        return {
            unit: self.options[unit][index]
            for unit, index in zip(self.options, chosen, strict=True)
        }

    def _offers(self, unit: Unit, costs: Costs) -> list[tuple[int, float]]:
        """The bytes and the cost of each of a unit's options."""
        sizes = [self._bytes({unit: option}) for option in self.options[unit]]
        return list(zip(sizes, costs[unit.pattern], strict=True))

    def _bytes(self, choice: Choice) -> int:
        """The bytes of the chosen units alone, by arithmetic."""
        float_bytes = model_of(self.store).dtype.itemsize
        total = 0
        for unit, encoding in choice.items():
            for shape, count in unit.shapes.items():
                if encoding:
                    total += count * self.menu.bytes_of(encoding, shape, float_bytes)
                else:
                    total += count * math.prod(shape) * float_bytes
        return total


def _offered(unit: Unit, fitting: Sequence[Encoding]) -> list[Encoding | None]:
    """A unit's options among the encodings that fit it, which go from coarse to fine.

    What cannot be measured gets the finest encoding or, if it is a table and so large, the finest
    under 8 bits.
    """
    if unit.is_measured:
        return list(fitting)
    if unit.weights[0].kind == "embedding":
        fitting = [encoding for encoding in fitting if encoding.grid.bits < 8]
    return [fitting[-1]]


def _usual_encoding(unit: Unit, four_bits: Sequence[Encoding]) -> Encoding:
    """The one with the smallest groups that fit the unit, or else a scale for each channel."""
    per_channel, *largest_groups_first = four_bits  # the menu's order
    preferred = [*reversed(largest_groups_first), per_channel]
    return next(encoding for encoding in preferred if unit.fits(encoding))


def _kinds_of(table: Table) -> dict[WeightInfo, str]:
    """Each weight's kind, in the words of the engines' lists."""
    kinds = {}
    for stored in table.stored:
        for info in stored.weights:
            kinds[info] = kind_of(stored)
    return kinds


def _as_one_unit(experts: Sequence[Unit]) -> Unit:
    sets: list[FusedSet] = []
    for unit in experts:
        sets += unit.sets
    return Unit("*.experts.*", tuple(sets))
