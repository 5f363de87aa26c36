"""A model without its layers. Its own forward pass gives the embedding, each layer's arguments, and the logits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from stages.models.live import quietly
from stages.runtime.hidden_states import MemoryBudget
from stages.runtime.layer_inputs import Call, LayerInputs, Output, mapped
from stages.runtime.modules import Reached, intercepting
from stages.runtime.seen import Seen

Answer = Callable[[int, torch.Tensor], torch.Tensor]
"""From a layer's number and its input to the hidden states that it is to return."""

_RETURN_LENGTHS = (0, 2, 3, 4, 1)  # of the tuple that layers return; 0 is a bare tensor


class OuterModel:
    def __init__(
        self, model: Any, layers: str, device: torch.device, probe_ids: torch.Tensor
    ) -> None:
        """Raises ValueError if the model's forward pass is not a chain of its layers."""
        self._model, self._device, self._probe_ids = model, device, probe_ids
        self._layers = [f"{layers}.{index}" for index in range(len(model.get_submodule(layers)))]
        head = model.get_output_embeddings()
        self._head = next((name for name, module in model.named_modules() if module is head), None)
        self._seeing = [
            name for name, module in model.named_modules() if hasattr(module, "get_image_features")
        ]
        errors = []
        for self._return_length in _RETURN_LENGTHS:
            try:
                self._check_chain()
                return
            except Exception as error:
                errors.append(error)
        raise next((error for error in errors if isinstance(error, _NoChain)), errors[0])

    def start(
        self,
        batches: Mapping[int, torch.Tensor],
        budget: MemoryBudget,
        seen: Mapping[int, Callable[[], Seen]] | None = None,
    ) -> LayerInputs:
        """For batches of token ids [samples, length]. `seen` is for those with pictures."""
        inputs = LayerInputs(batches, budget)
        for number, ids in sorted(batches.items(), key=lambda item: -item[1].shape[1]):
            if seen and number in seen:
                self._start_with_pictures(inputs, number, seen[number]())
            else:
                calls, _ = self._record(ids, lambda _, hidden: hidden)
                inputs.add(number, calls[0].hidden, [layer.call for layer in calls])
        return inputs

    def tower_output(self, inputs: Mapping[str, torch.Tensor]) -> Any:
        """What the language model is given of a sample's pictures."""

        def stop(get_image_features: Callable[..., Any], *positional: Any, **named: Any) -> None:
            raise Reached(get_image_features(*positional, **named))

        on_device = {name: value.to(self._device) for name, value in inputs.items()}
        try:
            with (
                intercepting(self._model, dict.fromkeys(self._seeing, stop), "get_image_features"),
                quietly(),
            ):
                self._model(**on_device, use_cache=False, return_dict=True)
        except Reached as reached:
            return reached.args[0]
        raise _NoChain("it does not ask its tower for a picture's features in the usual way")

    def head_inputs(self, inputs: LayerInputs, number: int) -> torch.Tensor:
        """[tokens, width], once `inputs` has passed the last layer."""
        final, last = inputs.hidden[number].clone(), len(self._layers) - 1
        _, found = self._record(
            inputs.ids[number], lambda index, hidden: final if index == last else hidden
        )
        if found is None:
            raise _NoChain("it has no head that predicts tokens")
        return found.flatten(0, -2)

    def logits(
        self, head_inputs: torch.Tensor, watch: Callable[[torch.Tensor], object]
    ) -> torch.Tensor:
        """For any number of tokens, with whatever scale or cap the model puts after its head. `watch` is shown what
        the head itself gives."""

        def at_head(head: Callable[..., torch.Tensor], *_: Any) -> torch.Tensor:
            watch(products := head(head_inputs[None]))
            return products

        functions: dict[str, Callable[..., Any]] = {
            name: partial(self._answer, index, lambda _, hidden: hidden, [])
            for index, name in enumerate(self._layers)
        }
        functions[str(self._head)] = at_head
        logits: torch.Tensor = self._forward(self._probe_ids[:1], functions).logits[0]
        if logits.shape[:-1] != head_inputs.shape[:-1]:
            raise _NoChain("its head does not give one prediction for each token")
        return logits

    def _start_with_pictures(self, inputs: LayerInputs, number: int, seen: Seen) -> None:
        """If layers return zeros, the next one gets just what the model adds. A trial with ones shows that it adds."""
        ids = inputs.ids[number]
        calls, _ = self._record(ids, lambda _, hidden: torch.zeros_like(hidden), seen)
        trial, at_head = self._record(ids, lambda _, hidden: torch.ones_like(hidden), seen)
        _, at_head_of_text = self._record(ids, lambda _, hidden: torch.ones_like(hidden))
        for plain, shifted in zip(calls[1:], trial[1:], strict=True):
            if not torch.equal(shifted.hidden, plain.hidden + 1):
                raise _NoChain("it changes the hidden states between its layers")
        if (
            at_head is not None
            and at_head_of_text is not None
            and not torch.equal(at_head, at_head_of_text)
        ):
            raise _NoChain("it adds a picture's features after its last layer")
        added = {after.index - 1: after.hidden for after in calls[1:] if after.hidden.any()}
        inputs.add(number, calls[0].hidden, [layer.call for layer in calls])
        inputs.add_pictures(number, ids != self._model.config.image_token_id, added)

    def _forward(
        self,
        ids: torch.Tensor,
        functions: Mapping[str, Callable[..., Any]],
        seen: Seen | None = None,
    ) -> Any:
        inputs = {"input_ids": ids.to(self._device)}
        towers: dict[str, Callable[..., Any]] = {}
        if seen:
            inputs |= seen.model_inputs(self._device)
            towers = dict.fromkeys(self._seeing, lambda *_, **__: seen.tower_output(self._device))
        with (
            intercepting(self._model, functions),
            intercepting(self._model, towers, "get_image_features"),
            quietly(),
        ):
            return self._model(**inputs, use_cache=False, return_dict=True)

    def _record(
        self, ids: torch.Tensor, answer: Answer, seen: Seen | None = None
    ) -> tuple[list[_LayerCall], torch.Tensor | None]:
        """Every layer's call, and the head's input."""
        calls: list[_LayerCall] = []
        functions: dict[str, Callable[..., Any]] = {
            name: partial(self._answer, index, answer, calls)
            for index, name in enumerate(self._layers)
        }
        at_head: list[torch.Tensor] = []

        def stop(_head: Any, inputs: torch.Tensor, *_: Any) -> None:
            at_head.append(inputs)
            raise Reached

        with suppress(Reached):
            self._forward(ids, functions | ({self._head: stop} if self._head else {}), seen)
        if [layer.index for layer in calls] != list(range(len(self._layers))):
            raise _NoChain("it does not call each of its layers once, in order")
        for before, after in pairwise(calls):
            if after.hidden.shape != before.answer.shape:
                raise ValueError("its layers do not pass on hidden states of one shape")
            if not (
                seen or after.hidden is before.answer or torch.equal(after.hidden, before.answer)
            ):
                raise _NoChain("it changes the hidden states between its layers")
        return calls, next(iter(at_head), None)

    def _answer(
        self,
        index: int,
        answer: Answer,
        calls: list[_LayerCall],
        _layer: Any,
        *positional: Any,
        **named: Any,
    ) -> Any:
        hidden = positional[0] if positional else named["hidden_states"]
        marker = Output(index - 1, 0)
        call = (
            ((marker, *positional[1:]), named)
            if positional
            else ((), named | {"hidden_states": marker})
        )
        calls.append(_LayerCall(index, hidden, call, result := answer(index, hidden)))
        if self._head is None and index + 1 == len(self._layers):
            raise Reached
        if not self._return_length:
            return result
        return result, *(Output(index, item) for item in range(1, self._return_length))

    def _check_chain(self) -> None:
        """Only the next layer's hidden states may depend on a layer's output. Two trials with noise show that."""
        last = len(self._layers) - 1

        def noise(trial: int, index: int, hidden: torch.Tensor) -> torch.Tensor:
            generator = torch.Generator().manual_seed(0 if index == last else 2 * index + trial)
            return torch.randn(hidden.shape, generator=generator).to(hidden)

        def fingerprint(value: Any) -> Any:
            return value.nan_to_num().tolist() if isinstance(value, torch.Tensor) else type(value)

        trials = []
        for trial in (1, 2):
            layers, at_head = self._record(self._probe_ids, partial(noise, trial))
            calls = [layer.call for layer in layers]
            trials.append([mapped(call, fingerprint) for call in (*calls, ((at_head,), {}))])
        if trials[0] != trials[1]:
            raise _NoChain("it computes with a layer's output outside of the next layer")


class _NoChain(ValueError):
    pass


@dataclass(frozen=True)
class _LayerCall:
    index: int
    hidden: torch.Tensor  # that the layer was given
    call: Call
    answer: torch.Tensor  # that it returned
