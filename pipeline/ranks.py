"""How many ranks there are, and where one of them stands."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """The sizes of tensor and pipeline parallelism.

    `moe_tp` and `moe_ep` say how the `tp` ranks share experts: by slicing each, or by taking some.
    """

    tp: int = 1
    pp: int = 1
    moe_tp: int = 1
    moe_ep: int = 1

    def ranks(self) -> list["Rank"]:
        return [Rank(index, self) for index in range(self.tp * self.pp)]


@dataclass(frozen=True)
class Rank:
    """One rank. `tp`, `pp`, `moe_tp` and `moe_ep` are its positions; `layout` has the sizes."""

    index: int
    layout: Layout

    @property
    def tp(self) -> int:
        return self.index % self.layout.tp

    @property
    def pp(self) -> int:
        return self.index // self.layout.tp

    @property
    def moe_tp(self) -> int:
        return self.tp // self.layout.moe_ep

    @property
    def moe_ep(self) -> int:
        return self.tp % self.layout.moe_ep
