"""Times and peak memory of whole processes, side by side. docs/performance.md has the method and the figures."""

import json
import os
import shutil
import sys
from pathlib import Path

from common import GRANITE, HERE, QUANTKILN, Bench, Measure, downloaded, output_of, row, table

GIB = 2**30
DBRX_LAYER = {
    "model_type": "dbrx", "d_model": 6144, "n_heads": 48, "n_layers": 1, "max_seq_len": 32768, "vocab_size": 100352,
    "attn_config": {"kv_n_heads": 8, "clip_qkv": 8, "rope_theta": 500000},
    "ffn_config": {"ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4}, "dtype": "bfloat16",
}  # fmt: skip
SMALL = {
    "model_type": "llama", "hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8,
    "vocab_size": 256, "dtype": "bfloat16",
}  # fmt: skip
planned_memory: dict[str, int] = {}
measured_memory: dict[str, int] = {}


def verdict(what: str, measured: str, target: str, met: bool) -> None:
    row(what, measured, target, "yes" if met else "**no**")


def fresh(name: str) -> Path:
    """Removing the last output and flushing its pages are no part of the next time."""
    shutil.rmtree(bench.work / name, ignore_errors=True)
    os.sync()
    return bench.work / name


def run(what: str, *words: str, name: str = "out") -> Measure:
    """With an empty cache, as on a first run."""
    words = (*words, f"output={fresh(name)}", f"cache.dir={fresh('cache')}")
    if what not in planned_memory:
        planned_memory[what] = json.loads(output_of(*QUANTKILN, "plan", *words, "--json"))["peak_memory"]
    measure = bench.measure(*QUANTKILN, "run", *words)
    measured_memory[what] = measure.memory
    return measure


def random_model(name: str, config: dict[str, object]) -> str:
    if not (bench.work / name / "config.json").exists():
        output_of(sys.executable, HERE / "random_model.py", bench.work / name, json.dumps(config))
    return f"model.path={bench.work / name}"


def import_time(module: str) -> float:
    return min(bench.measure(sys.executable, "-c", f"import {module}").seconds for _ in range(3))


def gptq() -> None:
    fresh("peer-gptq")
    peer = bench.measure(*bench.peer_gptq())
    peer_kl = bench.score(bench.work / "peer-gptq")["kl"]
    row("llm-compressor's GPTQ", f"{peer.seconds:.0f} s, {peer.memory / 1e9:.2f} GB, KL {peer_kl:.4f}", "", "")
    for effort, factor, most_kl in (("fast", 3, peer_kl), ("full", 1.5, 0.06)):
        ours = run(what := f"GPTQ, `quant.effort={effort}`", *bench.standard(), f"quant.effort={effort}", name=effort)
        ratio, kl = peer.seconds / ours.seconds, bench.score(bench.work / effort)["kl"]
        measured = f"{ratio:.2f}x faster ({ours.seconds:.0f} s), {ours.memory / 1e9:.2f} GB, KL {kl:.4f}"
        verdict(what, measured, f"{factor}x, KL {most_kl:.3f}", ratio >= factor and kl <= most_kl)


def convert() -> None:
    folder = downloaded(GRANITE)
    tp8 = "recipe=trtllm parallel.tp=8 parallel.embedding=vocab"
    timed = ["recipe=trtllm", "recipe=fp8", tp8]
    others = [
        "recipe=trtllm quant=w4a16 export.gpu_arch=sm80",
        "recipe=fp8 quant=w8a8",
        "recipe=gptq quant.effort=round",
    ]
    copies, runs = [], dict[str, list[Measure]]()
    for turn in range(3):
        fresh("out").mkdir()
        copies.append(bench.measure("cp", "--reflink=never", *folder.glob("*.safetensors"), bench.work / "out").seconds)
        for words in timed if turn else timed + others:
            runs.setdefault(words, []).append(run(f"Granite, `{words}`", *words.split(), f"model.path={folder}"))
    floor = min(copies) + import_time("torch")
    row("Floor: `cp` of Granite, and `import torch`", f"{floor:.1f} s, of which `cp` {min(copies):.1f} s", "", "")
    best = {words: min(each).seconds for words, each in runs.items()}
    bases = [(floor, "the floor", 1.5), (floor, "the floor", 2.5), (best[timed[0]], "tp 1", 1.2)]
    for words, (base, name, most) in zip(timed, bases, strict=True):
        ratio = best[words] / base
        verdict(f"Granite, `{words}`", f"{ratio:.2f}x {name} ({best[words]:.1f} s)", f"{most}x", ratio <= most)
    peak = max(measure.memory for each in runs.values() for measure in each)
    verdict(f"Granite, peak memory of {len(runs)} recipes without data", f"{peak / 1e9:.2f} GB", "1 GB", peak <= 1e9)


def dbrx() -> None:
    what, job = "One DBRX layer, `quant=w4a16`, tp 8", ["quant=w4a16", "export.gpu_arch=sm80", "parallel.tp=8"]
    measure = run(what, "recipe=trtllm", random_model("dbrx-layer", DBRX_LAYER), *job)
    verdict(what, f"{measure.memory / GIB:.2f} GiB ({measure.seconds:.0f} s)", "2 GiB", measure.memory <= 2 * GIB)


def scaling() -> None:
    def solve(layers: int, samples: int, *more: str) -> Measure:
        model = random_model(f"layers-{layers}", SMALL | {"num_hidden_layers": layers})
        what = f"GPTQ, {layers} layers, {samples} samples" + "".join(f", `{word}`" for word in more)
        return run(what, "recipe=gptq", model, *bench.windows(samples), *more)

    base, deep, long = solve(2, 16), solve(20, 16), solve(2, 160)
    for what, measure in (("layers", deep), ("samples", long)):
        ratio = measure.seconds / base.seconds
        verdict(f"Time for ten times the {what}", f"{ratio:.1f}x", "11x", ratio <= 11)
    ratio = deep.memory / base.memory
    verdict("Memory for ten times the layers", f"{ratio:.2f}x", "flat (1.1x)", ratio <= 1.1)
    spilled = solve(2, 160, "memory.hidden_gb=0.1")
    growth = [(each.memory - base.memory) / 1e9 for each in (spilled, long)]
    measured = "{:+.2f} GB ({:+.2f} GB without a budget)".format(*growth)
    verdict("Memory for ten times the samples, `memory.hidden_gb=0.1`", measured, "+0.1 GB", growth[0] <= 0.1)


def startup() -> None:
    torch, hydra = import_time("torch"), import_time("hydra")
    for words in ("run --help", "list", "diff gptq fp8"):
        seconds = min(bench.measure(*QUANTKILN, *words.split()).seconds for _ in range(3))
        share = (seconds - hydra) / torch
        measured = f"{share:.2f} of `import torch` ({seconds:.2f} s in all)"
        verdict(f"`{words}`, beyond Hydra's import", measured, "0.33", share < 1 / 3)


PARTS = {part.__name__: part for part in (gptq, convert, dbrx, scaling, startup)}
bench = Bench(__doc__, list(PARTS))
table("Work", "Measured", "Target", "Met")
for part in bench.parts:
    PARTS[part]()
table("Peak memory of", "`plan` says", "Measured", "Off by")
for what, planned in planned_memory.items():
    measured = measured_memory[what]
    row(what, f"{planned / 1e9:.2f} GB", f"{measured / 1e9:.2f} GB", f"{planned / measured - 1:+.0%}")
