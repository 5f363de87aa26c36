"""One of transformers' decoder layers, filled from the store, with our linear layers in it."""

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
    """A layer that can be run, watched, and given other weights.

    Everything is float32 but the products, which run in `dtype`. Modules are named from the layer
    down. A *site* is a module that we compute ourselves: a linear layer, or a module of experts.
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
        """`empty` is transformers' module on the meta device, which is copied and filled."""
        self.index = index
        self.name = name
        self.dtype = dtype
        self.weights = dict(weights.linears)
        self.others = dict(weights.others)
        self.watchers = Watchers()
        self.is_tapped = False
        self.watch_gradients: GradientWatch | None = None
        # The largest magnitude that `track` has been given. It shows NaN, and overflow of the
        # model's dtype.
        self.peak = torch.zeros(())
        # The runner sets this for a float16 model, whose products' inputs and outputs may overflow.
        self.tracks_products = False
        # Whether the layer may overwrite tensors, and so must be given copies of those that are
        # kept. The solver clears this if `trace.works_in_place` finds that it does not.
        self.works_in_place = True
        self._widened: dict[WeightInfo, ReferenceLinear] | None = None
        self.module = filled_copy(empty, weights.others)

        # The weights of each module that has any.
        self.infos: dict[str, list[WeightInfo]] = defaultdict(list)
        for info in infos:
            if info.module and info.weight.endswith(".weight"):
                self.infos[self.inner(info.module)].append(info)
        self.sites = [site for site, members in self.infos.items() if members[0] in self.weights]
        self.experts: dict[str, Experts] = {}
        for module_name, members in self.infos.items():
            self._take_over(module_name, members)

    def _take_over(self, name: str, infos: Sequence[WeightInfo]) -> None:
        """Puts our stand-in in the place of a site. Any other module is only watched."""
        module = self.module.get_submodule(name)
        if infos[0].kind == "expert":
            self.experts[name] = Experts(module, infos, self.project, self._saw_expert)
            module.forward = self.experts[name]
        elif name in self.sites:
            module.forward = partial(self.project_site, name)
            any_part = next(iter(self.weights[infos[0]].parts.values()))
            weight = LazyWeight(module.weight, any_part.device, partial(self.site_weight, name))
            set_tensor(module, "weight", weight)
        else:
            module.register_forward_hook(partial(self._saw_module, infos[0]))

    def inner(self, name: str) -> str:
        """A module's name from the layer down, given its name in the model."""
        return name.removeprefix(self.name).removeprefix(".")

    def close(self) -> None:
        """Frees the weights now.

        The stand-ins refer back to this object, so it would otherwise wait for the garbage
        collector.
        """
        self.__dict__.clear()

    @contextmanager
    def for_many_batches(self) -> Iterator[None]:
        """Keeps each weight dequantized, in `dtype`, after its first use.

        Meanwhile the weights must not change. The weights of experts are too many to keep.
        """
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
        """What the layer returns for the batch of that number. `inputs` stays at this layer.

        `instead` maps the names of modules to functions that run in their place. Each is given the
        module's own `forward`, and then the call's arguments.
        """
        positional, named = inputs.call(self.index, number, self.works_in_place)
        is_plain = self.dtype == torch.float32 and inputs.budget.device.type == "cpu"
        attention = nullcontext() if is_plain else AttentionIn(self.dtype)
        with intercepting(self.module, instead or {}), quietly(), attention:
            return self.module(*positional, **named)

    def advance(self, inputs: LayerInputs, number: int) -> torch.Tensor:
        """Runs one batch, and takes the output as the next layer's input."""
        return inputs.advance(self.index, number, self.run(inputs, number))

    def check(self) -> None:
        """Raises UserError if anything that was tracked is not finite.

        This waits for the device, so it comes after the last batch.
        """
        if not self.peak.isfinite():
            raise UserError(
                f"The activations of layer {self.index} hold NaN or infinity. "
                "Check its weights and config.json."
            )

    def track(self, *tensors: torch.Tensor) -> None:
        """Raises `peak` to the largest magnitude in the tensors."""
        for values in tensors:
            if values.numel():
                extremes = torch.stack(torch.aminmax(values))
                self.peak = extremes.abs().max().float().maximum(self.peak)

    def tap(
        self, attention: str, rounding: Mapping[str, Callable[[torch.Tensor], torch.Tensor]]
    ) -> None:
        """Shows q, k and v to the watcher, and rounds k and v as a quantized cache would.

        `attention` is the module's name in the model. `rounding` has a function under "k" and one
        under "v", or is empty if they stay float.
        """

        def show_and_round(*heads: torch.Tensor) -> tuple[torch.Tensor, ...]:
            if self.watchers.attention:
                by_token = (values.transpose(1, 2).flatten(0, 1) for values in heads)
                self.watchers.attention(AttentionCall(*by_token))
            used = []
            for which, values in zip("qkv", heads, strict=True):
                if which in rounding:
                    values = rounding[which](values)
                used.append(values)
            return tuple(used)

        install_tap(self.module.get_submodule(self.inner(attention)), show_and_round)
        self.is_tapped = True

    def project(self, info: WeightInfo, inputs: torch.Tensor) -> torch.Tensor:
        """Applies one linear weight, and shows that to the watchers."""
        if inputs.requires_grad:
            return torch.as_tensor(_Projection.apply(inputs, self, info))
        weight = self.weights[info]
        if self._widened is not None and info.kind == "linear":
            if info not in self._widened:
                self._widened[info] = weight.widened(self.dtype)
            weight = self._widened[info]
        outputs = weight(inputs, self.dtype).float()
        self._saw(info, inputs, outputs)
        if self.tracks_products:
            self.track(inputs, outputs)
        return outputs

    def project_site(self, site: str, inputs: torch.Tensor) -> torch.Tensor:
        """Applies a site's weights, and joins their outputs if the module fuses several."""
        outputs = [self.project(info, inputs) for info in self.infos[site]]
        if len(outputs) > 1:
            return torch.cat(outputs, -1)
        return outputs[0]

    def site_weight(self, site: str) -> torch.Tensor:
        """A site's weight as transformers holds it. A few models use one without its module."""
        weight = torch.cat([self.weights[info].weight.float() for info in self.infos[site]])
        if is_transposed_linear(self.module.get_submodule(site)):
            return weight.T
        return weight

    def _saw_module(
        self, info: WeightInfo, _module: Any, inputs: tuple[Any, ...], outputs: Any
    ) -> None:
        # A router that is no linear layer returns a tuple.
        if inputs and isinstance(outputs, torch.Tensor):
            self._saw(info, inputs[0], outputs)

    def _saw(self, info: WeightInfo, inputs: torch.Tensor, outputs: torch.Tensor) -> None:
        if self.watchers.weights and inputs.ndim > 1 and outputs.ndim > 1:
            self.watchers.weights(WeightCall(info, inputs.flatten(0, -2), outputs.flatten(0, -2)))

    def _saw_expert(self, call: ExpertCall) -> None:
        if self.watchers.experts:
            self.watchers.experts(call)


class _Projection(torch.autograd.Function):
    """A linear layer with gradients for its inputs alone.

    The weight is dequantized again on the way back, so that autograd holds no float copy of it.
    """

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, layer: Layer, info: WeightInfo) -> torch.Tensor:
        ctx.inputs = inputs.detach()
        ctx.layer = layer
        ctx.info = info
        return layer.project(info, ctx.inputs).clone()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, *outputs: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (gradients,) = outputs
        layer = ctx.layer
        if layer.watch_gradients:
            layer.watch_gradients(ctx.info, ctx.inputs, gradients)
        weight = layer.weights[ctx.info].weight.T
        return linear(gradients.to(layer.dtype), weight.to(layer.dtype)).float(), None, None


def filled_copy(empty: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """A copy of an empty module with these tensors in it. It shares the original's configs."""
    configs = {}
    for submodule in empty.modules():
        if hasattr(submodule, "config"):
            configs[id(submodule.config)] = submodule.config
    module = copy.deepcopy(empty, memo=configs)
    for key, value in tensors.items():
        set_tensor(module, key, value)
    return module
