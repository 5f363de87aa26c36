"""Runs each pass on the GPU and on the CPU and compares them, and then times two large layers.

It needs no network.
"""

import json
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import HERE, QUANTKILN, peer_command, row, table
from workloads import HAS_GPU, MANY_EXPERTS, ON_A_GPU, SMALL, WIDE, random_model

import quantkiln

DEADLINE = time.monotonic() + 560
TOLERANCE = (
    0.15  # of the KL. The devices multiply in different dtypes, which decides close roundings
)
DENSE = SMALL | {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_key_value_heads": 4,
    "num_hidden_layers": 2,
}
EXPERTS = DENSE | {
    "model_type": "mixtral",
    "intermediate_size": 256,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}
# Each has a model, a recipe and its keys.
PASSES = {
    "statistics, and a KV cache": (DENSE, "fp8", {"quant": "fp8_static", "kv": "fp8"}),
    "the solver": (DENSE, "gptq", {}),
    "sensitivity, rotation and descent": (DENSE, "gptq", {"quant.effort": "best", "quant.bits": 3}),
    "experts": (EXPERTS, "gptq", {"quant.effort": "best"}),
    "block types, and a table": (DENSE, "gguf", {}),
    "grids of vectors": (DENSE, "gguf", {"quant.type": "IQ3_XXS"}),
    "the float model's inputs, on a non-uniform grid": (
        DENSE,
        "gguf",
        {"quant.type": "IQ4_XS", "quant.effort": "fast"},
    ),
    "searched scales without data": (DENSE, "gguf", {"quant.effort": "round"}),
    "NVFP4": (DENSE, "fp8", {"quant": "nvfp4"}),
}


def random_ids(file: Path, samples: int, length: int) -> Path:
    generator = random.Random(file.name)
    file.write_text(json.dumps([generator.choices(range(256), k=length) for _ in range(samples)]))
    return file


def passes_agree(work: Path) -> bool:
    """Hidden states go to RAM and to disk, so that this is tried too."""
    keys: dict[str, object] = {
        "cache.enabled": False,
        "memory.hidden_gb": 0.002,
        "memory.ram_gb": 0.002,
        "overwrite": True,
    }
    for key in ("data", "evaluate"):
        keys |= {
            f"{key}.path": random_ids(work / f"{key}.json", 32, 128),
            f"{key}.samples": 32,
            f"{key}.seq_len": 128,
        }
    table("Pass", "KL on the CPU", "KL on the GPU", "Passed")
    results = []
    for name, (config, recipe, own) in PASSES.items():
        job = (
            keys
            | own
            | {
                "model.path": random_model(work / str(config["model_type"]), config),
                "output": work / "out",
            }
        )
        devices = ["cpu", "cuda"] if HAS_GPU else ["cpu"]
        runs = [quantkiln.run(recipe, job | {"device": device}, quiet=True) for device in devices]
        kls, is_slow = [run.metrics["kl"] for run in runs], "Slow sweep" in str(runs[-1].warnings)
        results.append(
            0 < kls[0] < 0.1 and math.isclose(kls[0], kls[-1], rel_tol=TOLERANCE) and not is_slow
        )
        verdict = "yes" if results[-1] else "**no**: the fused kernel" if is_slow else "**no**"
        row(name, f"{kls[0]:.3g}", f"{kls[1]:.3g}" if HAS_GPU else "not run", verdict)
    return all(results)


def seconds_of(*command: object) -> float | None:
    """None if the ten minutes run out."""
    started = time.monotonic()
    try:
        ended = subprocess.run(
            [*map(str, command)], capture_output=True, text=True, timeout=DEADLINE - started
        )
    except subprocess.TimeoutExpired:
        return None
    if ended.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{ended.stderr[-2000:]}")
    return time.monotonic() - started


def race(work: Path) -> None:
    """Ours come first, as the peer may use up the time. Each side's imports are left out."""
    samples, length = (128, 2048) if HAS_GPU else (4, 512)
    ids, ours = (
        random_ids(work / "ids.json", samples, length),
        dict[tuple[str, str], float | None](),
    )
    shapes = {"A Llama-8B layer": WIDE, "A layer of 128 experts": MANY_EXPERTS}
    models = {
        name: random_model(work / name, shape | {"num_hidden_layers": 1})
        for name, shape in shapes.items()
    }
    imports = (
        seconds_of(sys.executable, "-c", "import transformers.models.llama.modeling_llama") or 0
    )
    for name, model in models.items():
        for effort in ON_A_GPU if HAS_GPU else ["fast"]:
            job = [
                f"model.path={model}",
                f"data.path={ids}",
                f"data.samples={samples}",
                f"data.seq_len={length}",
            ]
            job += [
                f"quant.effort={effort}",
                f"output={work / 'out'}",
                "overwrite=true",
                "cache.enabled=false",
            ]
            seconds = seconds_of(*QUANTKILN, "run", "recipe=gptq", "evaluate.enabled=false", *job)
            ours[name, effort] = seconds and seconds - imports
    table(
        f"{samples} x {length} tokens",
        "Time",
        "Against llm-compressor",
        "Target",
    )
    for name, model in models.items():
        options = "--samples", samples, "--seq-len", length, "--group-size", 128
        python, *command = peer_command("llm-compressor", model, work / "by-peer", ids, *options)
        is_raced = Path(str(python)).exists() and (
            HAS_GPU or shapes[name] is WIDE
        )  # on a CPU, experts take it too long
        imports = (is_raced and seconds_of(python, "-c", "import llmcompressor")) or 0
        peer = seconds_of(python, *command) if is_raced else None
        for effort, seconds in (
            (effort, seconds) for (own, effort), seconds in ours.items() if own == name
        ):
            figures = ["out of time", ""]
            if seconds and peer:
                figures = [f"{seconds:.1f} s", f"{(peer - imports) / seconds:.2f}x faster"]
            elif seconds:
                figures = [f"{seconds:.1f} s", "out of time" if is_raced else "not run"]
            row(f"{name}, `{effort}`", *figures, f"{ON_A_GPU[effort]}x" if HAS_GPU else "")


if not HAS_GPU:
    print("torch sees no GPU here, so only the CPU's half is run, and nothing is compared.")
(HERE.parent / ".bench").mkdir(exist_ok=True)
with tempfile.TemporaryDirectory(dir=HERE.parent / ".bench") as folder:
    if not passes_agree(Path(folder)):
        sys.exit("A pass failed. Until that is mended, use device=cpu.")
    race(Path(folder))
