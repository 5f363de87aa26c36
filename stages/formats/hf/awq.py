"""The folder with quant_method "awq", in its GEMM layout.

It is only a container: any 4-bit solution in groups goes into it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.entry import Entry, full
from pipeline.errors import UserError
from pipeline.lazy import torch
from pipeline.store import Store
from stages.formats.format import Destination, Source
from stages.formats.hf.codes import packed, unpacked
from stages.formats.hf.folder import HuggingFace, quantization_of
from stages.formats.hf.module_names import ListedLinear, float_names, outside_roots
from stages.formats.hf.stored_linear import StoredLinear
from stages.formats.scales import drop_unused_zeros, scales_as
from stages.models.model import Model, model_of
from stages.numerics.grids import Encoding, Grid
from stages.numerics.quantized import Quantized

_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the outputs that a word's nibbles hold, from bit 0
_INVERSE = [_ORDER.index(output) for output in range(8)]


@dataclass(frozen=True)
class AwqFolder(HuggingFace):
    name = method = "awq"

    def holds(self, encoding: Encoding) -> bool:
        return encoding.is_plain_integer and encoding.grid.bits == 4 and encoding.group > 0

    def pack(self, weight: Quantized, name: str, model: Model) -> dict[str, Entry]:
        if weight.shape[0] % 8:
            raise UserError(
                f"{name} has {weight.shape[0]} outputs, and export=awq needs a multiple of 8. "
                "Leave it float, or use export=compressed_tensors."
            )
        # Codes and zero points are signed here, and `packed` adds 8: this 0 is stored as 8.
        zeros = weight.parts.get("zeros") or full(weight.parts["scales"].shape, 0, torch.int8)
        return {
            "qweight": _as_words(weight.parts["codes"]),
            "qzeros": _as_words(zeros),
            "scales": scales_as(weight, torch.float16, name).transpose(),
        }

    def describe(
        self, linears: Sequence[ListedLinear], store: Store, to: Destination
    ) -> dict[str, Any]:
        # vLLM looks for each name anywhere within its own, so a tower's root stands for all of
        # the tower.
        roots = [f"{root}." for root in outside_roots(model_of(store).table, linears)]
        encoding = next(linear.weight.encoding for linear in linears if linear.weight)
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": encoding.group,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": [*float_names(linears), *roots],
        }

    @classmethod
    def unpack(cls, linear: StoredLinear, source: Source) -> Quantized | None:
        if not linear.has("qweight"):
            return None
        config = quantization_of(source)
        bits = config.get("bits", config.get("w_bit"))
        version = str(config.get("version", "gemm")).lower()
        if bits != 4 or version != "gemm":
            raise UserError(
                f"{source.folder} is AWQ of {bits} bits in the layout {version}, "
                "and only 4-bit gemm can be read. Start from the float model."
            )
        group_size = max(config.get("group_size") or config["q_group_size"], 0)
        encoding = Encoding(Grid("int", 4, symmetric=False), (1, group_size), "float16")
        rows, columns = linear.shape
        groups = encoding.scale_shape(linear.shape)[1]

        scales = linear.scale("scales", groups, rows).transpose()
        code_words = linear.take("qweight", (columns, rows // 8), ("int32",))
        zero_words = linear.take("qzeros", (groups, rows // 8), ("int32",))
        parts = {
            "codes": _from_words(code_words, rows),
            "scales": scales,
            "zeros": _from_words(zero_words, rows),
        }
        return Quantized(encoding, parts)

    @classmethod
    def read(cls, source: Source) -> Store:
        store = super().read(source)
        drop_unused_zeros(store)
        return store


def _as_words(codes: Entry) -> Entry:
    """Packs codes [outputs, n] into int32 words [n, outputs / 8]."""
    return packed(_reordered(codes.transpose(), _ORDER), 4)


def _from_words(words: Entry, outputs: int) -> Entry:
    """Reverses `_as_words`."""
    return _reordered(unpacked(words, 4, outputs), _INVERSE).transpose()


def _reordered(codes: Entry, order: list[int]) -> Entry:
    """Puts each run of eight outputs of codes [n, outputs] in that order."""
    return codes.map(lambda value: value.unflatten(1, (-1, 8))[:, :, order].flatten(1))
