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
_NO_CLASS = "?"  # matches no module, so that `_find` tells the user to name a class


class Observer:
    """Gathers activation statistics from a transformers model, which it leaves as it found it.

        with Observer(model) as observer:
            for batch in batches:
                observer.observe(batch)
        observer.export("stats")

    `layer_class` and `norm_class` are classes or their names. By default the layers are those that
    the model declares unsplittable, and the norms are the modules with "Norm" in the name of their
    class.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        layer_class: type | str | None = None,
        norm_class: type | str | None = None,
    ) -> None:
        self._model = model
        if layer_class:
            self._layers = _find(model, [layer_class])
        else:
            self._layers = _find(model, getattr(model, "_no_split_modules", None) or [_NO_CLASS])
        if norm_class:
            self._norms = _find(model, [norm_class])
        else:
            norm_classes = [name for name in _class_names(model) if "Norm" in name]
            self._norms = _find(model, norm_classes or [_NO_CLASS])
        self._seen: dict[str, dict[str, Extremes]] = {kind: {} for kind in KINDS}
        self._open = False

    def __enter__(self) -> Observer:
        self._open = True
        return self

    def __exit__(self, *_: object) -> None:
        self._open = False

    def observe(self, batch: torch.Tensor | Mapping[str, torch.Tensor]) -> None:
        """Run token ids [samples, length], or a tokenizer's output.

        Tokens outside its attention mask never count.
        """
        if not self._open:
            raise UserError("Call observe() inside `with Observer(model) as observer:`.")
        batches = self._without_padding(batch)
        # Hooks exist only during this call, so nothing else that runs the model, another observer
        # included, is seen.
        with ExitStack() as undo, torch.no_grad():
            for module in self._model.modules():
                undo.callback(setattr, module, "training", module.training)
                module.training = False
            self._hook(undo)
            without_head = getattr(self._model, "base_model", self._model)
            for ids in batches:
                if ids.numel():
                    without_head(input_ids=ids, use_cache=False)

    def _without_padding(
        self, batch: torch.Tensor | Mapping[str, torch.Tensor]
    ) -> list[torch.Tensor]:
        """Batches of token ids on the model's device. With a mask, each sample is one by itself."""
        if isinstance(batch, Mapping):
            ids = batch["input_ids"]
            mask = batch.get("attention_mask")
        else:
            ids = batch
            mask = None
        ids = torch.atleast_2d(ids).to(next(self._model.parameters()).device)
        if mask is None:
            return [ids]
        mask = torch.atleast_2d(mask).bool().to(ids.device)
        return [row[is_kept][None] for row, is_kept in zip(ids, mask, strict=True)]

    def inputs(self) -> Table:
        """The statistics of the inputs of the linear layers inside decoder layers.

        The table is {statistic: {module name: tensor}}.
        """
        return self._table("inputs")

    def outputs(self) -> Table:
        """The statistics of those linear layers' outputs, and of the norms', as in `inputs`."""
        return self._table("outputs")

    def keys(self) -> Table:
        """The statistics of the keys, as the cache stores them.

        The table is {statistic: {layer name: [KV heads, head size]}}.
        """
        return self._table("key")

    def values(self) -> Table:
        """The statistics of the values, in a table like that of `keys`."""
        return self._table("value")

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write inputs_stats.pth, outputs_stats.pth, key_stats.pth and value_stats.pth."""
        contents = {file_name(kind): as_bytes(self._table(kind)) for kind in KINDS}
        for name, content in contents.items():
            write_atomically(Path(folder) / name, content)

    def _table(self, kind: str) -> Table:
        if not self._seen[kind]:
            raise UserError(
                f"No {kind} were seen. "
                "Call observe() first; layers must pass keys and values to a cache."
            )
        return table_of(kind, self._seen[kind])

    def _hook(self, undo: ExitStack) -> None:
        """Hooks the norms, the linear layers and the decoder layers, until `undo` closes."""
        for name, norm in self._norms.items():
            undo.enter_context(norm.register_forward_hook(partial(self._saw_norm, name)))
        for prefix, layer in self._layers.items():
            for name, module in layer.named_modules(prefix=prefix):
                if isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D":
                    saw_linear = partial(self._saw_linear, name)
                    undo.enter_context(module.register_forward_hook(saw_linear))
            lend_cache = partial(self._lend_cache, prefix)
            undo.enter_context(layer.register_forward_pre_hook(lend_cache, with_kwargs=True))

    def _saw_norm(self, name: str, _module: Any, _inputs: Any, output: torch.Tensor) -> None:
        self._add("outputs", name, output.flatten(0, -2))

    def _saw_linear(self, name: str, _module: Any, inputs: Any, output: torch.Tensor) -> None:
        self._add("inputs", name, inputs[0].flatten(0, -2))
        self._add("outputs", name, output.flatten(0, -2))

    def _add(self, kind: str, name: str, values: torch.Tensor) -> None:
        """Joins the extremes of `values`, a row for each token, with those seen so far."""
        if len(values):
            self._seen[kind][name] = Extremes.of(values, means=True) | self._seen[kind].get(name)

    def _lend_cache(self, name: str, layer: Any, positional: Any, named: Any) -> tuple[Any, Any]:
        """Gives a layer's arguments with a stand-in for its cache, which sees keys and values."""
        observer = self

        class Cache:
            def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
                # [samples, KV heads, length, head size] to [tokens, KV heads, head size]
                observer._add("key", name, keys.transpose(1, 2).flatten(0, 1))
                observer._add("value", name, values.transpose(1, 2).flatten(0, 1))
                return keys, values

        parameters = list(inspect.signature(layer.forward).parameters)
        accepted = [argument for argument in _CACHE_ARGUMENTS if argument in parameters]
        argument = accepted[0] if accepted else _CACHE_ARGUMENTS[0]
        if argument in parameters[: len(positional)]:
            position = parameters.index(argument)
            return (*positional[:position], Cache(), *positional[position + 1 :]), named
        others = {key: value for key, value in named.items() if key not in _CACHE_ARGUMENTS}
        return positional, {**others, argument: Cache()}


def _class_names(model: torch.nn.Module) -> set[str]:
    return {type(module).__name__ for module in model.modules()}


def _find(model: torch.nn.Module, classes: Any) -> dict[str, torch.nn.Module]:
    """The modules of these classes, by name. A class may be given by its name."""
    wanted = {cls if isinstance(cls, str) else cls.__name__ for cls in classes}
    modules = {
        name: module for name, module in model.named_modules() if type(module).__name__ in wanted
    }
    if not modules:
        hint = choices(min(wanted), _class_names(model))
        raise UserError(f"Name a layer_class and a norm_class that the model has. {hint}")
    return modules
