"""A model without its layers.

Its own forward pass gives the embedding, each layer's arguments, and the logits. That works if the
model is a *chain*: it calls each layer once, in order, and gives a layer's hidden states to nothing
but the next layer. `Runner.trying` turns the ValueError for any other model into a refusal.
"""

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

# The lengths of the tuple that a model may expect of its layers, in the order in which they are
# tried. 0 is a bare tensor.
_RETURN_LENGTHS = (0, 2, 3, 4, 1)


def _unchanged(_index: int, hidden: torch.Tensor) -> torch.Tensor:
    return hidden


def _zeros(_index: int, hidden: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(hidden)


def _ones(_index: int, hidden: torch.Tensor) -> torch.Tensor:
    return torch.ones_like(hidden)


class OuterModel:
    """Runs a model with a stand-in for each layer, which records its call and gives an `Answer`."""

    def __init__(
        self, model: Any, layers: str, device: torch.device, probe_ids: torch.Tensor
    ) -> None:
        """Raises ValueError if the model's forward pass is not a chain of its layers.

        `layers` is the name of the model's list of layers, and `probe_ids` are a short batch for
        trials.
        """
        self._model = model
        self._device = device
        self._probe_ids = probe_ids
        layer_count = len(model.get_submodule(layers))
        self._layers = [f"{layers}.{index}" for index in range(layer_count)]
        head = model.get_output_embeddings()
        self._head: str | None = None
        self._seeing = []  # the modules that can be asked for a picture's features
        for name, module in model.named_modules():
            if module is head:
                self._head = name
            if hasattr(module, "get_image_features"):
                self._seeing.append(name)
        self._find_return_length()

    def _find_return_length(self) -> None:
        """Tries each form of a layer's output, and keeps the first with which the model runs."""
        errors = []
        for length in _RETURN_LENGTHS:
            self._return_length = length
            try:
                self._check_chain()
                return
            except Exception as error:
                errors.append(error)
        for failure in errors:
            if isinstance(failure, _NoChain):  # it says more than the others
                raise failure
        raise errors[0]

    def start(
        self,
        batches: Mapping[int, torch.Tensor],
        budget: MemoryBudget,
        seen: Mapping[int, Callable[[], Seen]] | None = None,
    ) -> LayerInputs:
        """Records the layers' inputs for batches of token ids [samples, length].

        For each batch with pictures, `seen` has a function that reads the vision tower's output.
        """
        inputs = LayerInputs(batches, budget)
        longest_first = sorted(batches, key=lambda number: -batches[number].shape[1])
        for number in longest_first:
            if seen and number in seen:
                self._start_with_pictures(inputs, number, seen[number]())
            else:
                calls, _ = self._record(batches[number], _unchanged)
                inputs.add(number, calls[0].hidden, [layer.call for layer in calls])
        return inputs

    def tower_output(self, inputs: Mapping[str, torch.Tensor]) -> Any:
        """What the language model is given of a sample's pictures."""

        def stop(get_image_features: Callable[..., Any], *positional: Any, **named: Any) -> None:
            raise Reached(get_image_features(*positional, **named))

        on_device = {name: value.to(self._device) for name, value in inputs.items()}
        towers = dict.fromkeys(self._seeing, stop)
        try:
            with intercepting(self._model, towers, "get_image_features"), quietly():
                self._model(**on_device, use_cache=False, return_dict=True)
        except Reached as reached:
            return reached.args[0]
        raise _NoChain("it does not ask its tower for a picture's features in the usual way")

    def head_inputs(self, inputs: LayerInputs, number: int) -> torch.Tensor:
        """The head's inputs [tokens, width] for a batch that has passed the last layer.

        The model runs again with the last layer's stand-in returning the batch's hidden states, so
        it applies its own final norm.
        """
        final = inputs.hidden[number].clone()
        last = len(self._layers) - 1

        def answer(index: int, hidden: torch.Tensor) -> torch.Tensor:
            return final if index == last else hidden

        _, at_head = self._record(inputs.ids[number], answer)
        if at_head is None:
            raise _NoChain("it has no head that predicts tokens")
        return at_head.flatten(0, -2)

    def logits(
        self, head_inputs: torch.Tensor, watch: Callable[[torch.Tensor], object]
    ) -> torch.Tensor:
        """The logits of any number of tokens, with whatever scale or cap follows the head.

        The model runs on a probe sample, and its head is given `head_inputs` instead. `watch` is
        shown what the head itself gives.
        """

        def at_head(head: Callable[..., torch.Tensor], *_: Any) -> torch.Tensor:
            products = head(head_inputs[None])
            watch(products)
            return products

        functions = self._stand_ins(_unchanged, calls=[])
        functions[str(self._head)] = at_head
        logits: torch.Tensor = self._forward(self._probe_ids[:1], functions).logits[0]
        if logits.shape[:-1] != head_inputs.shape[:-1]:
            raise _NoChain("its head does not give one prediction for each token")
        return logits

    def _start_with_pictures(self, inputs: LayerInputs, number: int, seen: Seen) -> None:
        """Records a batch with pictures, and what the model adds between its layers.

        If layers return zeros, the next one gets just what the model adds. A trial with ones shows
        that adding is all that it does.
        """
        ids = inputs.ids[number]
        calls, _ = self._record(ids, _zeros, seen)
        trial, at_head = self._record(ids, _ones, seen)
        _, at_head_of_text = self._record(ids, _ones)
        for plain, shifted in zip(calls[1:], trial[1:], strict=True):
            if not torch.equal(shifted.hidden, plain.hidden + 1):
                raise _NoChain("it changes the hidden states between its layers")
        if (
            at_head is not None
            and at_head_of_text is not None
            and not torch.equal(at_head, at_head_of_text)
        ):
            raise _NoChain("it adds a picture's features after its last layer")
        added = {}
        for following in calls[1:]:
            if following.hidden.any():
                added[following.index - 1] = following.hidden
        inputs.add(number, calls[0].hidden, [layer.call for layer in calls])
        is_text = ids != self._model.config.image_token_id
        inputs.add_pictures(number, is_text, added)

    def _forward(
        self,
        ids: torch.Tensor,
        functions: Mapping[str, Callable[..., Any]],
        seen: Seen | None = None,
    ) -> Any:
        """Runs the model with `functions` in the place of modules, and `seen` in the tower's."""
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
        """Runs the model up to its head. Returns every layer's call, and the head's input."""
        calls: list[_LayerCall] = []
        at_head: torch.Tensor | None = None

        def stop(_head: Any, inputs: torch.Tensor, *_: Any) -> None:
            nonlocal at_head
            at_head = inputs
            raise Reached

        functions = self._stand_ins(answer, calls)
        if self._head:
            functions[self._head] = stop
        with suppress(Reached):
            self._forward(ids, functions, seen)

        if [layer.index for layer in calls] != list(range(len(self._layers))):
            raise _NoChain("it does not call each of its layers once, in order")
        for before, after in pairwise(calls):
            if after.hidden.shape != before.answer.shape:
                raise ValueError("its layers do not pass on hidden states of one shape")
            if seen:  # the model may add features, which `_start_with_pictures` checks
                continue
            if after.hidden is not before.answer and not torch.equal(after.hidden, before.answer):
                raise _NoChain("it changes the hidden states between its layers")
        return calls, at_head

    def _stand_ins(self, answer: Answer, calls: list[_LayerCall]) -> dict[str, Callable[..., Any]]:
        """A stand-in for each layer, by its name."""
        return {
            name: partial(self._stand_in, index, answer, calls)
            for index, name in enumerate(self._layers)
        }

    def _stand_in(
        self,
        index: int,
        answer: Answer,
        calls: list[_LayerCall],
        _layer: Any,
        *positional: Any,
        **named: Any,
    ) -> Any:
        """Adds a layer's call to `calls`, and returns the answer in the form that a layer does."""
        marker = Output(index - 1, 0)  # in the place of the hidden states
        call: Call
        if positional:
            hidden = positional[0]
            call = ((marker, *positional[1:]), named)
        else:
            hidden = named["hidden_states"]
            call = ((), named | {"hidden_states": marker})
        result = answer(index, hidden)
        calls.append(_LayerCall(index, hidden, call, result))
        is_last = index + 1 == len(self._layers)
        if is_last and self._head is None:
            raise Reached
        if not self._return_length:
            return result
        further_outputs = [Output(index, item) for item in range(1, self._return_length)]
        return result, *further_outputs

    def _check_chain(self) -> None:
        """Checks that only the next layer's hidden states depend on a layer's output.

        In two trials all layers but the last return different noise, and nothing else may differ.
        """
        last = len(self._layers) - 1

        def noise(trial: int, index: int, hidden: torch.Tensor) -> torch.Tensor:
            seed = 0 if index == last else 2 * index + trial
            generator = torch.Generator().manual_seed(seed)
            return torch.randn(hidden.shape, generator=generator).to(hidden)

        def fingerprint(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return value.nan_to_num().tolist()
            return type(value)

        trials = []
        for trial in (1, 2):
            layers, at_head = self._record(self._probe_ids, partial(noise, trial))
            calls = [layer.call for layer in layers]
            head_call: Call = ((at_head,), {})
            trials.append([mapped(call, fingerprint) for call in (*calls, head_call)])
        if trials[0] != trials[1]:
            raise _NoChain("it computes with a layer's output outside of the next layer")


class _NoChain(ValueError):
    """The model's forward pass is not a chain of its layers."""


@dataclass(frozen=True)
class _LayerCall:
    index: int
    hidden: torch.Tensor  # that the layer was given
    call: Call
    answer: torch.Tensor  # that it returned
