"""Times and peak memory of whole processes, side by side. docs/performance.md has the method and
the figures.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from common import (
    GPT2,
    GRANITE,
    HERE,
    QUANTKILN,
    SMOL,
    WIDE_SMOL,
    Bench,
    Measure,
    downloaded,
    output_of,
    peer_command,
    row,
    table,
)
from llama_cpp import FINE_TABLE, PEERS_FINE_TABLE, LlamaCpp
from workloads import HAS_GPU, MANY_EXPERTS, ON_A_GPU, SMALL, WIDE, random_model

from stages.models.manifests import read_manifest

GIB = 2**30
LADDER = "IQ2_M", "IQ3_XXS", "Q3_K_M", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_M", "Q6_K"
DBRX_LAYER = {
    "model_type": "dbrx", "d_model": 6144, "n_heads": 48, "n_layers": 1, "max_seq_len": 32768,
    "vocab_size": 100352,
    "attn_config": {"kv_n_heads": 8, "clip_qkv": 8, "rope_theta": 500000},
    "ffn_config": {"ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4},
    "dtype": "bfloat16",
}  # fmt: skip
GRANITE_LAYERS = SMALL | {
    "model_type": "granitemoe", "hidden_size": 1024, "intermediate_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 8, "num_hidden_layers": 2,
}  # fmt: skip
plans: dict[str, dict[str, Any]] = {}
measures: dict[str, Measure] = {}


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
    if what not in plans:
        plans[what] = json.loads(output_of(*QUANTKILN, "plan", *words, "--json"))
    measures[what] = bench.measure(*QUANTKILN, "run", *words)
    return measures[what]


def generated(name: str, config: dict[str, object]) -> str:
    return f"model.path={random_model(bench.work / name, config)}"


def import_time(module: str, python: object = sys.executable) -> float:
    return min(bench.measure(python, "-c", f"import {module}").seconds for _ in range(3))


def race(
    name: str, model: Path, samples: int, length: int, group: int, targets: dict[str, float]
) -> None:
    """On a GPU the imports take as long as the work, so both sides' are left out."""
    options = "--samples", samples, "--seq-len", length, "--group-size", group
    command = peer_command("llm-compressor", model, bench.work / "by-peer", bench.valid, *options)
    job = (
        "recipe=gptq",
        "export=compressed_tensors",
        f"quant.group_size={group}",
        f"model.path={model}",
    )
    job += (*bench.windows(samples), f"data.seq_len={length}")
    labels, runs = (
        {effort: f"{name}: `quant.effort={effort}`" for effort in targets},
        defaultdict(list),
    )
    for _ in range(2):  # in turns, as a shared machine's speed drifts
        fresh("by-peer")
        runs["peer"].append(bench.measure(*command))
        for effort, what in labels.items():
            runs[effort].append(run(what, *job, f"quant.effort={effort}", name=effort))
    peer, is_scored = min(runs["peer"]), name == "Standard"
    imports = import_time("llmcompressor", command[0]) if HAS_GPU else 0.0
    peer_kl = bench.score(bench.work / "by-peer")["kl"] if is_scored else None
    row(
        f"{name}: llm-compressor",
        f"{peer.seconds - imports:.0f} s, {peer.memory / 1e9:.2f} GB"
        + (f", KL {peer_kl:.4f}" if peer_kl else ""),
        "",
        "",
    )
    for effort, factor in targets.items():
        what, ours = labels[effort], min(runs[effort])
        seconds = ours.seconds - (
            import_time("transformers.models.llama.modeling_llama") if HAS_GPU else 0
        )
        ratio = (peer.seconds - imports) / seconds
        measured = f"{ratio:.2f}x faster ({seconds:.0f} s), {ours.memory / 1e9:.2f} GB"
        if peer_kl:
            kl, most = bench.score(bench.work / effort)["kl"], peer_kl if effort == "fast" else 0.06
            verdict(
                what,
                f"{measured}, KL {kl:.4f}",
                f"{factor}x, KL {most:.3f}",
                ratio >= factor and kl <= most,
            )
        else:
            verdict(
                what,
                measured,
                f"{factor}x, less memory",
                ratio >= factor and ours.memory < peer.memory,
            )


def gptq() -> None:
    race(
        "Standard",
        downloaded(bench.model),
        64,
        512,
        64,
        ON_A_GPU if HAS_GPU else {"fast": 3, "full": 1.5},
    )


def wide() -> None:
    layers, samples, length = (8, 128, 2048) if HAS_GPU else (1, 16, 512)
    generated(f"wide-{layers}", WIDE | {"num_hidden_layers": layers})
    race(
        "Wide",
        bench.work / f"wide-{layers}",
        samples,
        length,
        128,
        ON_A_GPU if HAS_GPU else {"fast": 2},
    )


def ladder() -> None:
    ladder_race("GPT-2", downloaded(GPT2), is_scored=True)


def wide_ladder() -> None:
    """A model without its later layers predicts nothing, so this race is not scored."""
    folder = bench.work / "first-layers"
    if not folder.exists():
        bench.measure(sys.executable, HERE / "first_layers.py", downloaded(WIDE_SMOL), 4, folder)
    ladder_race("Four layers of SmolLM2-1.7B", folder, is_scored=False)


def ladder_race(name: str, model: Path, is_scored: bool) -> None:
    """Eight types from 16 windows. Making the float file is not counted against llama.cpp."""
    bench.measure(
        *QUANTKILN,
        "run",
        "recipe=convert",
        "export=gguf",
        f"model.path={model}",
        f"output={fresh('floats')}",
    )
    peer = LlamaCpp(bench.work / "floats/model.gguf", fresh("by-llama.cpp"))
    peer.folder.mkdir()
    files = {mix: peer.folder / f"{mix}.gguf" for mix in LADDER}
    commands = [peer.imatrix_command(bench.valid, 16)]
    commands += [
        peer.quantize_command(mix, peer.imatrix, file, *PEERS_FINE_TABLE)
        for mix, file in files.items()
    ]
    theirs = sum(bench.measure(*command).cpu_seconds for command in commands)
    job = (
        "recipe=gguf",
        "quant.effort=fast",
        f"quant.type={','.join(LADDER)}",
        FINE_TABLE,
        f"model.path={model}",
    )
    job += (*bench.windows(16), f"output={fresh('ladder')}", f"cache.dir={fresh('cache')}")
    ours = bench.measure(*QUANTKILN, "run", "-m", *job)
    ratio = ours.cpu_seconds / theirs
    measured = (
        f"{ratio:.2f}x llama.cpp's CPU time ({ours.cpu_seconds:.0f} s, {theirs:.0f} s), "
        f"{ours.memory / 1e9:.2f} GB"
    )
    verdict(f"{name}, eight types", measured, "1.5x", ratio <= 1.5)
    for mix, file in files.items() if is_scored else ():
        own = peer.kl(bench.work / f"ladder/quant.type-{mix}/model.gguf", bench.test)
        other = peer.kl(file, bench.test)
        verdict(
            f"{name}, {mix}",
            f"{own / other:.2f}x its KL ({own:.4f}, {other:.4f})",
            "0.5x",
            own <= other / 2,
        )


def experts() -> None:
    """Two layers of Granite's shape, against two whose MLP is one such expert, on two numbers of
    tokens.
    """

    def seconds_per_weight(name: str, config: dict[str, object], samples: int) -> float:
        model = generated(name, GRANITE_LAYERS | config)
        run(
            f"GPTQ, two {name} layers, {samples} samples",
            "recipe=gptq",
            model,
            *bench.windows(samples),
        )
        seconds = float(
            re.findall(r"solve: done in ([\d.]+)", (bench.work / "last.log").read_text())[0]
        )
        return seconds / read_manifest(bench.work / "out").checkpoints["."]["parameters"]

    routed = seconds_per_weight(
        "granitemoe", {"num_local_experts": 32, "num_experts_per_tok": 8}, 32
    )
    for samples, what in (
        (32, "on the same samples"),
        (8, "that sees as many tokens as an expert"),
    ):
        ratio = routed / seconds_per_weight("granite", {"model_type": "granite"}, samples)
        verdict(
            f"GPTQ's time per weight of Granite's layers, against a dense one {what}",
            f"{ratio:.2f}x",
            "1.5x",
            ratio <= 1.5,
        )


def convert() -> None:
    """Both sides write into memory, as a disk's speed would hide the arithmetic."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        conversions(f"{folder}/out")


def conversions(output: str) -> None:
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
        fresh(output).mkdir()
        copies.append(
            bench.measure("cp", "--reflink=never", *folder.glob("*.safetensors"), output).seconds
        )
        for words in timed if turn else timed + others:
            measure = run(
                f"Granite, `{words}`", *words.split(), f"model.path={folder}", name=output
            )
            runs.setdefault(words, []).append(measure)
    floor = min(copies) + import_time("torch")
    row(
        "Floor: `cp` of Granite, and `import torch`",
        f"{floor:.1f} s, {min(copies):.1f} s without torch",
        "",
        "",
    )
    best = {words: min(each).seconds for words, each in runs.items()}
    bases = [(floor, "the floor", 1.1), (floor, "the floor", 1.5), (best[timed[0]], "tp 1", 1.2)]
    for words, (base, name, most) in zip(timed, bases, strict=True):
        ratio = best[words] / base
        verdict(
            f"Granite, `{words}`",
            f"{ratio:.2f}x {name} ({best[words]:.1f} s)",
            f"{most}x",
            ratio <= most,
        )
    peak = max(measure.memory for each in runs.values() for measure in each)
    verdict(
        f"Granite, peak memory of {len(runs)} recipes without data",
        f"{peak / 1e9:.2f} GB",
        "1 GB",
        peak <= 1e9,
    )


def dbrx() -> None:
    what, job = (
        "One DBRX layer, `quant=w4a16`, tp 8",
        ["quant=w4a16", "export.gpu_arch=sm80", "parallel.tp=8"],
    )
    measure = run(what, "recipe=trtllm", generated("dbrx-layer", DBRX_LAYER), *job)
    verdict(
        what,
        f"{measure.memory / GIB:.2f} GiB ({measure.seconds:.0f} s)",
        "2 GiB",
        measure.memory <= 2 * GIB,
    )


def scaling() -> None:
    def solve(layers: int, samples: int, *more: str) -> Measure:
        model = generated(f"layers-{layers}", SMALL | {"num_hidden_layers": layers})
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
    verdict(
        "Memory for ten times the samples, `memory.hidden_gb=0.1`",
        measured,
        "+0.1 GB",
        growth[0] <= 0.1,
    )


def estimates() -> None:
    """Only for the table of what `plan` says. These runs score themselves, as a user's do."""
    for name, model, samples in (("SmolLM2", f"{SMOL}-Instruct", 16), ("Granite", GRANITE, 8)):
        for words in (
            "recipe=fp8",
            *(f"recipe={recipe} data.samples={samples}" for recipe in ("gptq", "gguf")),
        ):
            run(f"{name}, `{words}`", *words.split(), f"model.path={downloaded(model)}")


def rerun() -> None:
    job = (
        "recipe=gptq",
        "export=compressed_tensors",
        generated("layers-16", SMALL | {"num_hidden_layers": 16}),
    )
    job += (
        *bench.windows(32),
        "overwrite=true",
        f"cache.dir={fresh('cache')}",
        f"output={fresh('out')}",
    )
    first, rule = bench.measure(*QUANTKILN, "run", *job), "quant.rules=[{match:'*.15.*',bits:8}]"
    again = bench.measure(*QUANTKILN, "run", *job, rule)
    ratio = again.seconds / first.seconds
    verdict(
        "A changed rule for the last of 16 layers",
        f"{ratio:.2f} of a fresh run ({again.seconds:.0f} s)",
        "0.5",
        ratio <= 0.5,
    )


def planning() -> None:
    """transformers' default DeepSeek-V3 has the real one's sizes."""
    many = MANY_EXPERTS | {"num_hidden_layers": 24, "num_local_experts": 64}
    for name, config in {
        "24 layers of 64 experts": many,
        "DeepSeek-V3": {"model_type": "deepseek_v3"},
    }.items():
        fresh("config").mkdir()
        (bench.work / "config/config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
        plain, fit = (
            bench.measure(
                *QUANTKILN, "plan", f"model.path={bench.work / 'config'}", *words.split()
            ).seconds
            for words in ("recipe=gptq", "recipe=fit budget.bits=5")
        )
        verdict(
            f"`plan recipe=fit`, {name}",
            f"{fit / plain:.1f}x `recipe=gptq` ({fit:.1f} s)",
            "5x",
            fit <= 5 * plain,
        )


def sweep_planning() -> None:
    """Qwen3-32B's sizes, with a real tokenizer."""
    sizes = {
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_hidden_layers": 64,
        "num_attention_heads": 64,
    }
    config = {
        "model_type": "qwen3",
        "num_key_value_heads": 8,
        "vocab_size": 151936,
        "dtype": "bfloat16",
        **sizes,
    }
    fresh("config").mkdir()
    (bench.work / "config/config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(downloaded(SMOL) / name, bench.work / "config")
    job = "recipe=ladder", f"model.path={bench.work / 'config'}"
    twelve = "-m", f"quant.type={','.join(LADDER)},IQ2_XXS,Q2_K,IQ3_M,Q8_0"
    one, every = (
        min(bench.measure(*QUANTKILN, "plan", *job, *words).seconds for _ in range(3))
        for words in ((), twelve)
    )
    verdict(
        "`plan -m`, twelve types of a 32B model",
        f"{every / one:.1f}x one plan ({every:.1f} s)",
        "2x",
        every <= 2 * one,
    )


def startup() -> None:
    torch, hydra = import_time("torch"), import_time("hydra")
    for words in ("run --help", "list", "diff gptq fp8"):
        seconds = min(bench.measure(*QUANTKILN, *words.split()).seconds for _ in range(3))
        share = (seconds - hydra) / torch
        measured = f"{share:.2f} of `import torch` ({seconds:.2f} s in all)"
        verdict(f"`{words}`, beyond Hydra's import", measured, "0.33", share < 1 / 3)


PARTS = {
    part.__name__: part
    for part in (
        gptq,
        wide,
        ladder,
        wide_ladder,
        experts,
        convert,
        dbrx,
        scaling,
        rerun,
        planning,
        sweep_planning,
        estimates,
        startup,
    )
}
bench = Bench(__doc__, list(PARTS))
table("Work", "Measured", "Target", "Met")
for part in bench.parts:
    PARTS[part]()
table("Run", "Memory by `plan`", "Measured", "Time by `plan`", "Measured")
for what, plan in plans.items():
    memories = (f"{count / 1e9:.2f} GB" for count in (plan["peak_memory"], measures[what].memory))
    row(what, *memories, f"{plan['seconds']:.0f} s", f"{measures[what].seconds:.0f} s")
