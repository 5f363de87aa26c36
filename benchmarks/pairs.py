"""Jobs in which each value of each of five choices meets each value of the others.

Faults hide where features meet.

`make engines` has every engine judge them all, and the default tests have transformers judge a
sample.
"""

import io
import json
import random
import shutil
from contextlib import redirect_stderr
from itertools import combinations, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from families import CALIBRATION, command
from tiny_models import auto_class, build_tiny

from stages.families.demo import write_byte_tokenizer

_WHOLE_BLOCKS = {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
TRAITS: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("llama", {"num_key_value_heads": 4}),
    "experts": (
        "qwen3_moe",
        {"num_key_value_heads": 4, "moe_intermediate_size": 128, "norm_topk_prob": True},
    ),
    "hybrid": (
        "qwen3_next",
        _WHOLE_BLOCKS | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    ),
    "tied": ("qwen2", {"num_key_value_heads": 4, "tie_word_embeddings": True}),
    "vision": ("idefics3", {"text_config": {"num_key_value_heads": 4}}),
    "embedding": ("qwen3", {"num_key_value_heads": 4}),
}
_CT, _INTEGERS = "compressed_tensors", "quant=gptq quant.effort=round quant.group_size=32"
# Each scheme's keys, and the formats that hold it.
SCHEMES = {
    "float": ("quant=none", "hf gguf"),
    "4 bits, solved": ("quant=gptq quant.effort=fast", f"{_CT} gptq awq gguf"),
    "zero points": (f"{_INTEGERS} quant.symmetric=false", f"{_CT} gptq awq gguf"),
    "5 to 7 bits": (
        f"{_INTEGERS} quant.bits=5 "
        f"quant.rules=[{{match:*.1.self_attn.*,bits:6}},{{match:*o_proj,bits:7}}]",
        f"{_CT} gguf",
    ),
    "packed tables": (f"{_INTEGERS} quant.head=true quant.embedding=4", f"{_CT} gguf"),
    "FP8": ("quant=fp8_dynamic", f"{_CT} modelopt"),
    "static FP8": ("quant=fp8_static", f"{_CT} fp8 modelopt"),
    "FP8 blocks": ("quant=fp8_block", f"{_CT} fp8"),
    "W8A8": ("quant=w8a8", _CT),
    "NVFP4": ("quant=nvfp4 quant.effort=round", f"{_CT} modelopt"),
    "MXFP4": ("quant=mxfp4 quant.effort=round", _CT),
    "block types": ("quant=gguf quant.effort=round", "gguf"),
    "fit": ("recipe=fit budget.bits=12 quant.effort=fast", f"{_CT} gguf"),
}
FORMATS = ("hf", _CT, "gptq", "awq", "fp8", "modelopt", "gguf")
SOURCES = ("safetensors", "pickled shards", "adapter", "dequantized", "rotated output", "gguf")
TRANSFORMS = ("none", "Rotate", "Smooth")
IDS = CALIBRATION[:4]


class Case(NamedTuple):
    trait: str
    scheme: str
    format: str
    source: str
    transform: str

    def __str__(self) -> str:
        return ", ".join(self)

    def pairs(self) -> set[Any]:
        return set(combinations(enumerate(self), 2))

    @property
    def is_plausible(self) -> bool:
        lacks_gguf = self.trait in ("hybrid", "vision") and "gguf" in (self.format, self.source)
        return self.format in SCHEMES[self.scheme][1].split() and not lacks_gguf


def cases(seed: int = 0) -> list[Case]:
    """A job that is refused shows nothing of its other pairs, so those that can run cover all that
    they can first.
    """
    every, chosen, met = (
        [Case(*each) for each in product(TRAITS, SCHEMES, FORMATS, SOURCES, TRANSFORMS)],
        [],
        set(),
    )
    random.Random(seed).shuffle(every)
    for pool in ([each for each in every if each.is_plausible], every):
        left = {each: each.pairs() - met for each in pool}
        while left[best := max(left, key=lambda each: len(left[each]))]:
            chosen.append(best)
            met |= (found := set(left[best]))
            for pairs in left.values():
                pairs -= found
    return chosen


def loaded(folder: Path, **options: Any) -> Any:
    with redirect_stderr(io.StringIO()):  # compressed-tensors draws progress bars
        kind = auto_class(transformers.AutoConfig.from_pretrained(folder))
        return kind.from_pretrained(folder, **options).requires_grad_(False)


def build_trait(folder: Path, trait: str, **changes: Any) -> Path:
    write_byte_tokenizer(build_tiny(folder, TRAITS[trait][0], **TRAITS[trait][1] | changes))
    if trait == "embedding":
        (folder / "1_Pooling").mkdir(exist_ok=True)
        (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_lasttoken": True}))
        kinds = {"": "Transformer", "1_Pooling": "Pooling"}
        modules = [
            {"path": path, "type": f"sentence_transformers.models.{kind}"}
            for path, kind in kinds.items()
        ]
        (folder / "modules.json").write_text(json.dumps(modules))
    return folder


def _source(kind: str, model: Path, work: Path) -> tuple[str, Path]:
    """The keys that name it, and the float model that it stands for.

    Raises if quantkiln cannot make it.
    """
    made = work / "source"
    if kind == "pickled shards":
        from safetensors.torch import load_file

        tensors = load_file(shutil.copytree(model, made) / "model.safetensors")
        listing = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
        for file in set(listing.values()):
            torch.save(
                {name: each for name, each in tensors.items() if listing[name] == file}, made / file
            )
        (made / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": listing}))
        (made / "model.safetensors").unlink()
    elif kind == "adapter":
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(0)
        options = LoraConfig(
            r=4, lora_alpha=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False
        )
        (adapted := get_peft_model(loaded(model, dtype=torch.float32), options)).save_pretrained(
            made
        )
        adapted.merge_and_unload().bfloat16().save_pretrained(
            shutil.copytree(model, work / "merged")
        )
        return f"model.path={model} model.adapter={made}", work / "merged"
    elif kind != "safetensors":
        job = {"dequantized": "fp8", "rotated output": "rotate", "gguf": "convert export=gguf"}[
            kind
        ]
        code, text = command(
            f"run recipe={job} model.path={model} output={made} cache.enabled=false"
        )
        if code:
            raise ValueError(text)
    return f"model.path={made if made.exists() else model}" + " model.dequantize=true" * (
        kind == "dequantized"
    ), model


def written(case: Case, model: Path, work: Path) -> tuple[Path, Path] | None:
    """The output and the model that it was scored against, or None if the job is refused while
    planning.
    """
    work.mkdir(parents=True)
    (text := work / "ids.jsonl").write_text(
        "".join(json.dumps({"input_ids": row}) + "\n" for row in IDS.tolist())
    )
    try:
        source, reference = _source(case.source, model, work)
    except ValueError:
        assert not case.is_plausible
        return None
    keys = f"recipe=base {SCHEMES[case.scheme][0]}".removeprefix(
        "recipe=base " * (case.scheme == "fit")
    )
    keys += (
        f" {source} export={case.format} output={work / 'out'} cache.enabled=false "
        f"evaluate.reference={reference}"
    )
    keys += "".join(
        f" {key}.path={text} {key}.samples=4 {key}.seq_len={IDS.shape[1]}"
        for key in ("data", "evaluate")
    )
    if case.transform != "none":
        keys += f" +stages.transform={{_target_:stages.{case.transform},needs:[calibrate]}}"
        keys += " stages.quantize.needs=[transform]"
    code, text = command(f"run {keys}")
    if code and "HYDRA_FULL_ERROR" not in text and command(f"plan {keys}")[0]:
        return None
    assert not code, text
    return work / "out", reference


def fault_in_transformers(case: Case, output: Path, reference: Path) -> str | None:
    """Whether the files compute something as far from the reference as the run has reported."""
    ours = json.loads((output / "quantkiln.json").read_text())["metrics"]["kl"]
    models = [loaded(each, dtype=torch.float32) for each in (reference, output)]
    if case.format == "fp8":  # without a GPU, it decodes them to bfloat16
        models[1].to(torch.float32)
    exact = models[0](IDS, output_hidden_states=True)
    with torch.autocast("cpu", enabled="FP4" in case.scheme):  # and these always
        own = models[1](IDS, output_hidden_states=True)
    p, q = exact.logits.log_softmax(-1), own.logits.float().log_softmax(-1)
    theirs = float((p.exp() * (p - q)).sum(-1).mean())
    # It leaves the activations of experts float, and without a GPU those of the fp8 format too.
    is_finer = "quant=fp8" in SCHEMES[case.scheme][0] and (
        case.format == "fp8" or case.trait in ("experts", "hybrid")
    )
    if not ours * (0.3 if is_finer else 0.85) - 1e-5 <= theirs <= min(ours * 1.15 + 1e-5, 0.1):
        return f"its KL is {theirs:.3g}, and {ours:.3g} was reported"
    vectors = [each.hidden_states[-1] for each in (exact, own)]
    if (
        case.trait == "embedding"
        and (off := float((vectors[1] - vectors[0]).norm() / vectors[0].norm())) > 0.7
    ):
        return f"its vectors are off by {off:.2f} of their length"
    return None
