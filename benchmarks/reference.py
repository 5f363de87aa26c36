"""What transformers computes from a compressed-tensors folder, with no code of quantkiln's.

The compressed-tensors library unpacks the weights, and they go into the float model. transformers'
own loader of that format is left out, as it skips experts in some families.
"""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from safetensors.torch import load_file, save_file
from tiny_models import auto_class
from torch.overrides import TorchFunctionMode

_PRODUCTS = {
    "linear": (0, 1),
    "matmul": (0, 1),
    "__matmul__": (0, 1),
    "bmm": (0, 1),
    "addmm": (1, 2),
}  # input, weight


def loaded(folder: Path) -> Any:
    kind = auto_class(transformers.AutoConfig.from_pretrained(folder))
    model = kind.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    return model.requires_grad_(False)


def unpacked(folder: Path) -> tuple[dict[str, torch.Tensor], set[str]]:
    """Every tensor as a float, and the names of those that were quantized."""
    tensors, names = load_file(folder / "model.safetensors"), set()
    for module in [
        name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")
    ]:
        scales = tensors.pop(f"{module}.weight_scale").float()
        if f"{module}.weight_packed" in tensors:
            shape = torch.Size(tensors.pop(f"{module}.weight_shape"))
            codes = unpack_from_int32(tensors.pop(f"{module}.weight_packed"), 4, shape)
            weight = codes * scales.repeat_interleave(shape[1] // scales.shape[1], 1)
            weight = weight.T if _is_conv1d(folder, module) else weight
        else:
            weight = tensors[f"{module}.weight"].float() * (
                scales.T if _is_conv1d(folder, module) else scales
            )
        tensors[f"{module}.weight"] = weight.contiguous()
        names.add(f"{module}.weight")
    for name in [name for name in tensors if name.endswith(".0.w2_weight_packed")]:
        tensors |= _gpt_oss_experts(tensors, name.removesuffix(".0.w2_weight_packed"))
    return tensors, names


def _gpt_oss_experts(tensors: dict[str, torch.Tensor], module: str) -> dict[str, torch.Tensor]:
    """Takes them out of `tensors`, and stacks them as the float model does."""

    def matrix(name: str) -> torch.Tensor:
        words, scales = (
            tensors.pop(f"{name}_weight_packed"),
            tensors.pop(f"{name}_weight_scale").float(),
        )
        codes = unpack_from_int32(words, 4, torch.Size([len(words), 8 * words.shape[1]]))
        return (codes * scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1)).T

    experts = range(len(tensors[f"{module}.down_proj_bias"]))
    names = {"gate_up_proj": "w13", "down_proj": "w2"}
    return {
        f"{module}.{name}": torch.stack([matrix(f"{module}.{e}.{own}") for e in experts])
        for name, own in names.items()
    }


def _is_conv1d(folder: Path, module: str) -> bool:
    kind = json.loads((folder / "config.json").read_text())["model_type"]
    return kind in ("gpt2", "gpt-sw3", "openai-gpt") and "lm_head" not in module


def with_weights_of(output: Path, source: Path) -> Any:
    tensors, quantized = unpacked(output)
    floats = load_file(source / "model.safetensors")
    apart = {
        name: tensors.pop(name) for name in quantized - floats.keys()
    }  # experts that were stacked as floats
    with tempfile.TemporaryDirectory() as folder:
        stacks = {
            name: value
            for name, value in floats.items()
            if name not in tensors and value.ndim == 3 and apart
        }
        save_file(tensors | stacks, Path(folder) / "model.safetensors", {"format": "pt"})
        shutil.copy(source / "config.json", folder)
        model = loaded(Path(folder))
    for name, weight in apart.items():
        inner, expert, part = re.fullmatch(
            r".*?(\.\d+\..*)\.(\d+)\.(gate|up|down)_proj.weight", name
        ).groups()
        (module,) = (module for name, module in model.named_modules() if name.endswith(inner))
        gated = part != "down" and hasattr(module, "gate_up_proj")
        matrix = (module.gate_up_proj if gated else getattr(module, f"{part}_proj"))[int(expert)]
        if getattr(module, "is_transposed", type(module).__name__ == "Llama4TextExperts"):
            matrix = matrix.T
        if gated:
            half = ("gate", "up").index(part)
            matrix = (
                matrix.chunk(2)[half]
                if getattr(module, "is_concatenated", True)
                else matrix[half::2]
            )
        matrix.copy_(weight)
    return model


class Fp8Inputs(TorchFunctionMode):
    """Rounds, token by token, what is multiplied with a weight that differs from the source's."""

    def __init__(self, model: Any, source: Any) -> None:
        super().__init__()
        pairs = zip(model.parameters(), source.parameters(), strict=True)
        self.changed = {
            own.untyped_storage().data_ptr()
            for own, before in pairs
            if not torch.equal(own, before)
        }

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        inputs, weight = _PRODUCTS.get(getattr(function, "__name__", ""), (0, len(args)))
        if weight < len(args) and args[weight].untyped_storage().data_ptr() in self.changed:
            scales = args[inputs].abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
            rounded = (args[inputs] / scales).clamp(-448, 448).to(
                torch.float8_e4m3fn
            ).float() * scales
            args = (*args[:inputs], rounded, *args[inputs + 1 :])
        return function(*args, **kwargs or {})


def divergence(output: Path, source: Path, ids: torch.Tensor) -> float:
    """The mean KL divergence from the float model, of an output with 4-bit weights or with dynamic
    FP8.
    """
    exact, model = loaded(source), with_weights_of(output, source)
    is_fp8 = (
        json.loads((output / "config.json").read_text())["quantization_config"]["format"]
        == "float-quantized"
    )
    p = exact(input_ids=ids, use_cache=False).logits.log_softmax(-1).clamp(min=-1e30)
    with Fp8Inputs(model, exact) if is_fp8 else torch.no_grad():
        q = model(input_ids=ids, use_cache=False).logits.log_softmax(-1).clamp(min=-1e30)
    return float((p.exp() * (p - q)).sum(-1).mean())
