"""One of transformers' decoder layers, filled from the store, with our linear layers standing in for its own."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from pipeline.errors import UserError
from stages.models.anatomy import is_transposed_linear
from stages.models.live import quietly
from stages.models.table import WeightInfo
from stages.numerics.products import linear
from stages.runtime.attention import AttentionIn, install_tap
from stages.runtime.calls import AttentionCall, ExpertCall, Watchers, WeightCall
from stages.runtime.experts import Experts
from stages.runtime.layer_inputs import LayerInputs
from stages.runtime.lazy_weight import LazyWeight
from stages.runtime.linear import ReferenceLinear
from stages.runtime.modules import intercepting, set_tensor

GradientWatch = Callable[[WeightInfo, torch.Tensor, torch.Tensor], None]
"""Is shown a linear layer's inputs, and the gradients at its outputs."""


@dataclass(frozen=True)
class LayerWeights:
    linears: Mapping[WeightInfo, ReferenceLinear]
    others: Mapping[str, torch.Tensor]  # by key within the layer

    def to(self, device: torch.device) -> LayerWeights:
        linears = {info: linear.to(device) for info, linear in self.linears.items()}
        return LayerWeights(linears, {key: value.to(device) for key, value in self.others.items()})


class Layer:
    """Everything is float32 but the products, which run in `dtype`. Modules are named from the layer down.

    A *site* is a module that we compute ourselves: a linear layer, or a module of experts.
    """

    def __init__(
        self,
        index: int,
        name: str,
        empty: Any,
        infos: Sequence[WeightInfo],
        weights: LayerWeights,
        dtype: torch.dtype,
    ) -> None:
        self.index, self.name, self.dtype = index, name, dtype
        self.weights, self.others = dict(weights.linears), dict(weights.others)
        self.watchers = Watchers()
        self.is_tapped = False
        self.watch_gradients: GradientWatch | None = None
        self.peak = torch.zeros(())  # the largest magnitude among the outputs that were tracked
        self.tracks_products = False  # and among the inputs and outputs of its products, if the model's range is narrow
        self.works_in_place = (
            True  # so that it needs a copy of whatever is kept, unless a trace shows otherwise
        )
        self._widened: dict[WeightInfo, ReferenceLinear] | None = None
        self.module = filled_copy(empty, weights.others)
        self.infos: dict[str, list[WeightInfo]] = defaultdict(
            list
        )  # the weights of each module that has any
        for info in infos:
            if info.module and info.weight.endswith(".weight"):
                self.infos[self.inner(info.module)].append(info)
        self.sites = [site for site, each in self.infos.items() if each[0] in self.weights]
        self.experts: dict[str, Experts] = {}
        for site, each in self.infos.items():
            module = self.module.get_submodule(site)
            if each[0].kind == "expert":
                module.forward = self.experts[site] = Experts(
                    module, each, self.project, self._saw_expert
                )
            elif site in self.sites:
                module.forward = partial(self.project_site, site)
                device = next(iter(self.weights[each[0]].parts.values())).device
                set_tensor(
                    module,
                    "weight",
                    LazyWeight(module.weight, device, partial(self.site_weight, site)),
                )
            else:
                module.register_forward_hook(partial(self._saw_module, each[0]))

    def inner(self, name: str) -> str:
        return name.removeprefix(self.name).removeprefix(".")

    def close(self) -> None:
        """The stand-ins refer back to this object, so it would otherwise wait for the garbage collector."""
        self.__dict__.clear()

    @contextmanager
    def for_many_batches(self) -> Iterator[None]:
        """Meanwhile the weights must not change. Each is widened once, but for experts', which are too many."""
        self._widened = {}
        try:
            yield
        finally:
            self._widened = None

    def run(
        self,
        inputs: LayerInputs,
        number: int,
        instead: Mapping[str, Callable[..., Any]] | None = None,
    ) -> Any:
        """What the layer returns for one batch. `instead` intercepts some of its modules."""
        positional, named = inputs.call(self.index, number, self.works_in_place)
        is_plain = (self.dtype, inputs.budget.device.type) == (torch.float32, "cpu")
        attention = nullcontext() if is_plain else AttentionIn(self.dtype)
        with intercepting(self.module, instead or {}), quietly(), attention:
            return self.module(*positional, **named)

    def advance(self, inputs: LayerInputs, number: int) -> torch.Tensor:
        return inputs.advance(self.index, number, self.run(inputs, number))

    def check(self) -> None:
        """Of what has been tracked. This waits for the device, so it comes after the last batch."""
        if not self.peak.isfinite():
            raise UserError(
                f"The activations of layer {self.index} hold NaN or infinity. Check its weights and config.json."
            )

    def track(self, *tensors: torch.Tensor) -> None:
        for values in tensors:
            if values.numel():
                self.peak = (
                    torch.stack(torch.aminmax(values)).abs().max().float().maximum(self.peak)
                )

    def tap(
        self, attention: str, rounding: Mapping[str, Callable[[torch.Tensor], torch.Tensor]]
    ) -> None:
        """Shows q, k and v to the watcher, and rounds k and v as a quantized cache would."""

        def seen(*heads: torch.Tensor) -> tuple[torch.Tensor, ...]:
            if self.watchers.attention:
                self.watchers.attention(
                    AttentionCall(*(values.transpose(1, 2).flatten(0, 1) for values in heads))
                )
            named = zip("qkv", heads, strict=True)
            return tuple(
                rounding[which](values) if which in rounding else values for which, values in named
            )

        install_tap(self.module.get_submodule(self.inner(attention)), seen)
        self.is_tapped = True

    def project(self, info: WeightInfo, inputs: torch.Tensor) -> torch.Tensor:
        if inputs.requires_grad:
            return torch.as_tensor(_Projection.apply(inputs, self, info))
        weight = self.weights[info]
        if self._widened is not None and info.kind == "linear":
            weight = self._widened[info] = self._widened.get(info) or weight.widened(self.dtype)
        outputs = weight(inputs, self.dtype).float()
        self._saw(info, inputs, outputs)
        if self.tracks_products:
            self.track(inputs, outputs)
        return outputs

    def project_site(self, site: str, inputs: torch.Tensor) -> torch.Tensor:
        outputs = [self.project(info, inputs) for info in self.infos[site]]
        return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]

    def site_weight(self, site: str) -> torch.Tensor:
        """As transformers holds it, for the few models that use a weight without calling its module."""
        weight = torch.cat([self.weights[info].weight.float() for info in self.infos[site]])
        return weight.T if is_transposed_linear(self.module.get_submodule(site)) else weight

    def _saw_module(
        self, info: WeightInfo, _module: Any, inputs: tuple[Any, ...], outputs: Any
    ) -> None:
        if inputs and isinstance(
            outputs, torch.Tensor
        ):  # a router that is no linear layer returns a tuple
            self._saw(info, inputs[0], outputs)

    def _saw(self, info: WeightInfo, inputs: torch.Tensor, outputs: torch.Tensor) -> None:
        if self.watchers.weights and inputs.ndim > 1 and outputs.ndim > 1:
            self.watchers.weights(WeightCall(info, inputs.flatten(0, -2), outputs.flatten(0, -2)))

    def _saw_expert(self, call: ExpertCall) -> None:
        if self.watchers.experts:
            self.watchers.experts(call)


class _Projection(torch.autograd.Function):
    """A linear layer that can be differentiated by its inputs, without keeping its weight widened."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, layer: Layer, info: WeightInfo) -> torch.Tensor:
        ctx.inputs, ctx.layer, ctx.info = inputs.detach(), layer, info
        return layer.project(info, ctx.inputs).clone()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, *outputs: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (gradients,), layer = outputs, ctx.layer
        if layer.watch_gradients:
            layer.watch_gradients(ctx.info, ctx.inputs, gradients)
        weight = layer.weights[ctx.info].weight.T
        return linear(gradients.to(layer.dtype), weight.to(layer.dtype)).float(), None, None


def filled_copy(empty: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    configs = {
        id(module.config): module.config for module in empty.modules() if hasattr(module, "config")
    }
    module = copy.deepcopy(empty, configs)
    for key, value in tensors.items():
        set_tensor(module, key, value)
    return module
