"""Statistics of a model that is already in memory."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, choices
from pipeline.files import write_atomically
from pipeline.lazy import torch
from stages.formats.statistics_files import KINDS, Table, as_bytes, file_name, table_of
from stages.numerics.extremes import Extremes

_CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past")


class Observer:
    """Gathers activation statistics from a transformers model, which it leaves as it found it.

        with Observer(model) as observer:
            for batch in batches:
                observer.observe(batch)
        observer.export("stats")

    `layer_class` and `norm_class` are classes or their names. By default the layers are those that the model
    declares unsplittable, and the norms are the modules with "Norm" in the name of their class.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        layer_class: type | str | None = None,
        norm_class: type | str | None = None,
    ) -> None:
        self._model = model
        self._layers = _find(
            model,
            [layer_class] if layer_class else getattr(model, "_no_split_modules", None) or ["?"],
        )
        norms = {
            type(module).__name__ for module in model.modules() if "Norm" in type(module).__name__
        }
        self._norms = _find(model, [norm_class] if norm_class else sorted(norms) or ["?"])
        self._seen: dict[str, dict[str, Extremes]] = {kind: {} for kind in KINDS}
        self._open = False

    def __enter__(self) -> Observer:
        self._open = True
        return self

    def __exit__(self, *_: object) -> None:
        self._open = False

    def observe(self, batch: torch.Tensor | Mapping[str, torch.Tensor]) -> None:
        """Run token ids [samples, length], or a tokenizer's output. Tokens outside its attention mask never count."""
        if not self._open:
            raise UserError("Call observe() inside `with Observer(model) as observer:`.")
        ids, mask = (
            (batch["input_ids"], batch.get("attention_mask"))
            if isinstance(batch, Mapping)
            else (batch, None)
        )
        ids = torch.atleast_2d(ids).to(next(self._model.parameters()).device)
        kept = None if mask is None else torch.atleast_2d(mask).bool().to(ids.device)
        rows = (
            [ids]
            if kept is None
            else [row[each][None] for row, each in zip(ids, kept, strict=True)]
        )
        # Hooks exist only during this call, so nothing else that runs the model, another observer included, is seen.
        with ExitStack() as undo, torch.no_grad():
            for module in self._model.modules():
                undo.callback(setattr, module, "training", module.training)
                module.training = False
            self._hook(undo)
            for row in rows:
                if row.numel():
                    getattr(self._model, "base_model", self._model)(input_ids=row, use_cache=False)

    def inputs(self) -> Table:
        """{statistic: {module name: tensor}} for the inputs of the linear layers inside decoder layers."""
        return self._table("inputs")

    def outputs(self) -> Table:
        """Likewise for their outputs, and those of the norms."""
        return self._table("outputs")

    def keys(self) -> Table:
        """{statistic: {layer name: [KV heads, head size]}}, as the cache stores them."""
        return self._table("key")

    def values(self) -> Table:
        return self._table("value")

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write inputs_stats.pth, outputs_stats.pth, key_stats.pth and value_stats.pth."""
        for name, content in {
            file_name(kind): as_bytes(self._table(kind)) for kind in KINDS
        }.items():
            write_atomically(Path(folder) / name, content)

    def _table(self, kind: str) -> Table:
        if not self._seen[kind]:
            raise UserError(
                f"No {kind} were seen. Call observe() first; layers must pass keys and values to a cache."
            )
        return table_of(kind, self._seen[kind])

    def _hook(self, undo: ExitStack) -> None:
        for name, norm in self._norms.items():
            undo.enter_context(norm.register_forward_hook(partial(self._saw, name, False)))
        for prefix, layer in self._layers.items():
            for name, module in layer.named_modules(prefix=prefix):
                if isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D":
                    undo.enter_context(module.register_forward_hook(partial(self._saw, name, True)))
            undo.enter_context(
                layer.register_forward_pre_hook(partial(self._lend_cache, prefix), with_kwargs=True)
            )

    def _saw(
        self, name: str, linear: bool, _module: Any, inputs: Any, output: torch.Tensor
    ) -> None:
        if linear:
            self._add("inputs", name, inputs[0].flatten(0, -2))
        self._add("outputs", name, output.flatten(0, -2))

    def _add(self, kind: str, name: str, values: torch.Tensor) -> None:
        if len(values):
            self._seen[kind][name] = Extremes.of(values, means=True) | self._seen[kind].get(name)

    def _lend_cache(self, name: str, layer: Any, positional: Any, named: Any) -> tuple[Any, Any]:
        observer = self

        class Cache:
            def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
                observer._add("key", name, keys.transpose(1, 2).flatten(0, 1))
                observer._add("value", name, values.transpose(1, 2).flatten(0, 1))
                return keys, values

        parameters = list(inspect.signature(layer.forward).parameters)
        argument = next(
            (each for each in _CACHE_ARGUMENTS if each in parameters), _CACHE_ARGUMENTS[0]
        )
        if argument in parameters[: len(positional)]:
            at = parameters.index(argument)
            return (*positional[:at], Cache(), *positional[at + 1 :]), named
        return positional, {k: v for k, v in named.items() if k not in _CACHE_ARGUMENTS} | {
            argument: Cache()
        }


def _find(model: torch.nn.Module, classes: Any) -> dict[str, torch.nn.Module]:
    names = {each if isinstance(each, str) else each.__name__ for each in classes}
    found = {
        name: module for name, module in model.named_modules() if type(module).__name__ in names
    }
    if not found:
        known = {type(module).__name__ for module in model.modules()}
        raise UserError(
            f"Name a layer_class and a norm_class that the model has. {choices(min(names), known)}"
        )
    return found
