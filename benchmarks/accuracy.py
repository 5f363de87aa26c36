"""The tables of docs/accuracy.md, and further comparisons for work on the solver."""

import argparse
import json
import os
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from common import (
    GPT2,
    GRANITE,
    HERE,
    QUANTKILN,
    WIDE_SMOL,
    Bench,
    downloaded,
    output_of,
    peer_command,
    row,
    table,
)
from llama_cpp import FINE_TABLE, PEERS_FINE_TABLE, PROGRAMS, THREADS, LlamaCpp, call

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
AUTO_ROUND_STEPS = os.getenv("AUTO_ROUND_STEPS", "200")
PEERS = {
    "llm-compressor": "llm-compressor",
    "GPTQModel": "gptqmodel",
    f"AutoRound, {AUTO_ROUND_STEPS} steps": "auto-round",
}
KINDS = {"answers": "Own answers", "code": "Code", "languages": "Languages", "prose": "WikiText"}
LADDER = ("Q8_0", "Q4_K_M", "IQ3_XXS", "IQ2_XXS")
GPTQ = "quant=gptq", "quant.group_size=64"


def run(name: str, *words: object) -> Path:
    """The cache makes a repeated benchmark short."""
    output = bench.work / name
    bench.measure(
        *QUANTKILN,
        "run",
        *words,
        f"output={output}",
        "overwrite=true",
        f"cache.dir={bench.work / 'kept'}",
    )
    return output


def own_kl(*words: object) -> float:
    manifest = run("scored", "recipe=evaluate", *words, "evaluate.enabled=true") / "quantkiln.json"
    return float(json.loads(manifest.read_text())["metrics"]["kl"])


def outside_texts(purpose: str = "reported") -> list[Path]:
    folder, declarations = bench.work / "outside", HERE.parent / ".bench/udhr/declaration"
    if not (folder / "tuning").exists():
        bench.measure(
            sys.executable,
            HERE / "outside_texts.py",
            downloaded(INSTRUCT),
            bench.test,
            declarations,
            folder,
        )
    return [folder / purpose / f"{kind}.json" for kind in KINDS]


def some_outside_texts(step: int, length: int = 512) -> list[Path]:
    """Every n-th sample of each kind, where many files or large ones are scored."""
    folder = bench.work / f"outside/one-in-{step}"
    texts = outside_texts()
    folder.mkdir(exist_ok=True)
    for text in texts:
        samples = [(ids[:length], first) for ids, first in json.loads(text.read_text())[::step]]
        (folder / text.name).write_text(json.dumps(samples))
    return [folder / text.name for text in texts]


def shipped_samples(model: str, count: int) -> Path:
    folder = bench.work / f"{Path(model).name}-samples-{count}"
    if not folder.exists():
        bench.measure(sys.executable, HERE / "shipped_samples.py", downloaded(model), count, folder)
    return folder


def by_peer(name: str, model: str, text: Path, samples: int) -> Path:
    """Its checkpoint, which is kept for the next time."""
    output, options = (
        bench.work / f"by-{name}-{text.stem}",
        ("--samples", samples, "--steps", AUTO_ROUND_STEPS),
    )
    if not any(output.rglob("config.json")):
        bench.measure(*peer_command(name, downloaded(model), output, text, *options))
    folder = next(output.rglob("config.json")).parent
    if (
        name == "gptqmodel"
    ):  # transformers reads its files only with its own kernels; this changes no value
        return run("converted", "recipe=convert", f"model.path={folder}")
    return folder


def by_kind(what: str, checkpoint: Path, packed: Path | None = None) -> None:
    """`packed` is the folder whose size counts, if the checkpoint is its floats."""
    scores = bench.score(checkpoint, *outside_texts(), model=INSTRUCT)
    scores |= (
        {"bytes": sum(file.stat().st_size for file in packed.glob("*.safetensors"))}
        if packed
        else {}
    )
    row(what, f"{scores['bytes'] / 1e6:.1f}", *(f"{scores[kind]:.4f}" for kind in (*KINDS, "kl")))


def four_bits() -> None:
    table("4 bits in groups of 64", "MB", *KINDS.values(), "Mean")
    job = "recipe=gptq", "export=compressed_tensors", f"model.path={downloaded(INSTRUCT)}"
    by_kind("`recipe=gptq data.samples=32`", run("mixed-32", *job, "data.samples=32"))
    by_kind(
        "`recipe=gptq quant.effort=best`",
        run("mixed-best", *job, "data.samples=32", "quant.effort=best"),
    )


def peers() -> None:
    table("4 bits in groups of 64", "MB", *KINDS.values(), "Mean")
    for what, name in PEERS.items():
        by_kind(what, by_peer(name, INSTRUCT, shipped_samples(INSTRUCT, 32) / "mixed.json", 32))


def q4_k_m() -> None:
    table("Q4_K_M", "MB", *KINDS.values(), "Mean")
    judge, job = llama_cpp_for(INSTRUCT), ("recipe=gguf", f"model.path={downloaded(INSTRUCT)}")
    files = {
        "`recipe=gguf`": run("mixed-gguf", *job) / "model.gguf",
        "`recipe=ladder`": run("mixed-ladder", *job, "quant.effort=fast") / "model.gguf",
        "llama-quantize": judge.quantized(
            "Q4_K_M", shipped_samples(INSTRUCT, 40) / "mixed.txt", 40
        ),
    }
    for what, file in files.items():
        by_kind(what, file)


def ask(*words: object) -> list[dict]:
    """LLAMA_SERVER may name a faster build's folder. conda-forge's has only SSE3."""
    engine = (
        "--engine-path",
        os.getenv("LLAMA_SERVER", PROGRAMS),
        f"--engine-flags=--threads {THREADS}",
    )
    return json.loads(output_of(*QUANTKILN, "ask", *words, *engine, "--max-tokens", 256, "--json"))


def ladder() -> None:
    """Each type by us and by llama-quantize: its KL, and its answers to the shipped questions."""
    judge, text = llama_cpp_for(INSTRUCT), shipped_samples(INSTRUCT, 40) / "mixed.txt"
    job = (
        "-m",
        "recipe=ladder",
        f"quant.type={','.join(LADDER)}",
        f"model.path={downloaded(INSTRUCT)}",
    )
    ours = run("ladder", *job, "evaluate.enabled=false")
    files = {"float": judge.floats}
    for mix in LADDER:
        files[f"{mix}, quantkiln"] = ours / f"quant.type-{mix}/model.gguf"
        files[f"{mix}, llama-quantize"] = judge.quantized(mix, text, 40)
    table(
        "File",
        "MB",
        *KINDS.values(),
        "Mean",
        "End",
        "Loop",
        "Right",
        "Same text",
        "Right lost",
        "Right gained",
    )
    floats: list[dict] = []
    for what, file in files.items():
        (result,) = ask(file)
        floats = floats or result["answers"]
        pairs = list(zip(floats, result["answers"], strict=True))
        same = sum(first["text"] == other["text"] for first, other in pairs) / len(pairs)
        changes = Counter((first["right"], other["right"]) for first, other in pairs)
        shares = [
            f"{share:.0%}" for share in (result["ended"], result["looped"], result["right"], same)
        ]
        scores = bench.score(file, *outside_texts(), model=INSTRUCT) if what != "float" else {}
        kls = [f"{scores.get(kind, 0):.4f}" for kind in (*KINDS, "kl")]
        row(
            what,
            f"{file.stat().st_size / 1e6:.1f}",
            *kls,
            *shares,
            changes[True, False],
            changes[False, True],
        )


def own_answers() -> None:
    """The shipped text with the model's sampled answers, against that text alone."""
    chats = bench.work / "own-answers.jsonl"
    if not chats.exists():
        ask(llama_cpp_for(INSTRUCT).floats, "--save", chats, "--temperature", 0.8)
    job = (
        "recipe=gguf",
        "quant.effort=fast",
        f"model.path={downloaded(INSTRUCT)}",
        "data.samples=16",
    )
    table("Calibrated on", "Seed", *KINDS.values(), "Mean")
    for seed in range(3):
        for what, path in {
            "the shipped text": "mixed",
            "that and its answers": f"[mixed,{chats}]",
        }.items():
            output = run(
                "own-answers", *job, f"data.path={path}", f"seed={seed}", "evaluate.enabled=false"
            )
            scores = bench.score(output / "model.gguf", *some_outside_texts(3), model=INSTRUCT)
            row(what, seed, *(f"{scores[kind]:.4f}" for kind in (*KINDS, "kl")))


def large() -> None:
    """Both SmolLM2 models have one tokenizer. This takes some hours on two cores."""
    table("SmolLM2-1.7B-Instruct, Q4_K_M", "MB", *KINDS.values(), "Mean")
    job = (
        "recipe=gguf",
        "quant.effort=fast",
        f"model.path={downloaded(WIDE_SMOL)}",
        "evaluate.enabled=false",
    )
    text = shipped_samples(WIDE_SMOL, 16) / "mixed.txt"
    files = {
        "`recipe=ladder`": run("large", *job) / "model.gguf",
        "llama-quantize": llama_cpp_for(WIDE_SMOL, "float16").quantized("Q4_K_M", text, 16),
    }
    for what, file in files.items():
        scores = bench.score(file, *some_outside_texts(5, 320), model=WIDE_SMOL)
        row(
            what,
            f"{scores['bytes'] / 1e6:.1f}",
            *(f"{scores[kind]:.4f}" for kind in (*KINDS, "kl")),
        )


def few_tokens() -> None:
    arguments = (
        downloaded(INSTRUCT),
        llama_cpp_for(INSTRUCT).floats,
        some_outside_texts(3)[0].parent,
    )
    print(output_of(sys.executable, HERE / "few_tokens.py", *arguments, bench.work / "few-tokens"))


def first_tokens() -> None:
    job = (
        "recipe=gptq",
        "export=compressed_tensors",
        "quant.group_size=64",
        f"model.path={downloaded(GRANITE)}",
    )
    folder = run("granite", *job, *bench.windows(8))
    print(
        output_of(sys.executable, HERE / "first_tokens.py", downloaded(GRANITE), folder, bench.test)
    )


def mlx() -> None:
    """Both folders are turned into floats by mlx-lm."""

    def converted(source: Path, name: str, flag: str) -> Path:
        shutil.rmtree(folder := bench.work / name, ignore_errors=True)
        bench.measure(
            HERE.parent / ".engines/mlx/bin/mlx_lm",
            "convert",
            "--hf-path",
            source,
            "--mlx-path",
            folder,
            flag,
        )
        return folder

    table("MLX, 4 bits in groups of 64", "MB", *KINDS.values(), "Mean")
    job = (
        "recipe=mlx",
        f"model.path={downloaded(INSTRUCT)}",
        "data.samples=32",
        "evaluate.enabled=false",
    )
    folders = {
        "`recipe=mlx`": run("mlx", *job),
        "`mlx_lm convert -q`": converted(downloaded(INSTRUCT), "by-mlx", "-q"),
    }
    for what, folder in folders.items():
        by_kind(what, converted(folder, "mlx-floats", "-d"), folder)


def float4() -> None:
    """Weights alone, on 8 windows."""
    table("Scheme", "Ours", "llm-compressor's GPTQ")
    model = downloaded(bench.model)
    for name in ("nvfp4", "mxfp4"):
        job = "recipe=gptq", f"quant={name}", "quant.activations=false", "export=compressed_tensors"
        ours, theirs = (
            run(name, *job, f"model.path={model}", *bench.windows(8)),
            bench.work / f"by-llm-compressor-{name}",
        )
        options = "--samples", 8, "--scheme", f"{name.upper()}A16"
        bench.measure(*peer_command("llm-compressor", model, theirs, bench.valid, *options))
        row(name.upper(), *(f"{bench.score(each)['kl']:.4f}" for each in (ours, theirs)))


def quality() -> None:
    """The worst kind is found by the run, and its windows are given to llama.cpp as text."""
    table(
        "`budget.kl`",
        "MB",
        "Worst kind",
        "Its KL by the run",
        "By llama-perplexity",
        "Of the bound",
    )
    judge, texts = llama_cpp_for(DISTILGPT2), shipped_samples(DISTILGPT2, 32)
    job = "recipe=fit", "export=gguf", f"model.path={downloaded(DISTILGPT2)}", "data.samples=32"
    for bound in (0.01, 0.05):
        folder = run(f"quality-{bound}", *job, f"budget.kl={bound}")
        kinds = json.loads((folder / "quantkiln.json").read_text())["metrics"]["kinds"]
        worst, file = max(kinds, key=lambda kind: kinds[kind]["kl"]), folder / "model.gguf"
        kl = judge.kl(file, texts / f"{worst}.txt")
        figures = (f"{each:.4f}" for each in (kinds[worst]["kl"], kl))
        row(bound, f"{file.stat().st_size / 1e6:.1f}", worst, *figures, f"{kl / bound:.2f}")


def defaults() -> None:
    texts = outside_texts("tuning")[0].parent
    print(
        output_of(
            sys.executable,
            HERE / "defaults.py",
            downloaded(INSTRUCT),
            texts,
            bench.work / "defaults",
        )
    )


def standard() -> None:
    table("Checkpoint", "KL", "KL by `evaluate`")
    model = downloaded(bench.model)
    fp8 = ["recipe=fp8", f"model.path={model}"]
    folders = {
        "`recipe=gptq`, no caution": run("full", *bench.standard(), "quant.without=[caution]"),
        "`recipe=gptq quant.effort=best`": run("best", *bench.standard(), "quant.effort=best"),
        "`recipe=fp8`": run("fp8", *fp8),
        "`recipe=fp8 quant=fp8_static kv=fp8`": run(
            "static", *fp8, "quant=fp8_static", "kv=fp8", *bench.windows()
        ),
    }
    for what, folder in folders.items():
        kl = own_kl(
            f"model.path={folder}", f"evaluate.path={bench.test}", f"evaluate.reference={model}"
        )
        row(what, f"{bench.score(folder)['kl']:.4f}", f"{kl:.4f}")
    for what, name in PEERS.items():
        row(what, f"{bench.score(by_peer(name, bench.model, bench.valid, 64))['kl']:.4f}", "")


def short(model: str, samples: int = 16, windows: int = 8) -> list[str]:
    """A quarter of the standard workload's text, so that dozens of cases take minutes each on two
    cores.
    """
    scored = f"evaluate.path={bench.test}", f"evaluate.samples={windows}"
    return [f"model.path={downloaded(model)}", *bench.windows(samples), *scored]


def method() -> None:
    table("Method", "KL")
    steps = {
        "plain rounding (`quant.effort=round`)": ["quant.effort=round"],
        "GPTQ (`quant.effort=plain`)": ["quant.effort=plain"],
        "+ search": ["quant.without=[guard,emphasis,caution,drift,residual]"],
        "+ guard and emphasis": ["quant.without=[caution,drift,residual]"],
        "+ drift": ["quant.without=[residual,caution]"],
        "+ residual": ["quant.without=[caution]"],
        "+ caution (`quant.effort=full`, the default)": [],
        "+ rotated values": ["quant.rotate=values"],
        "+ tokens": ["quant.effort=best", "quant.without=[rows]"],
        "+ rows (`quant.effort=best`)": ["quant.effort=best"],
        "`best` at 3 bits": ["quant.effort=best", "quant.bits=3"],
        "up to residual, with `quant.negative_scales=true`": [
            "quant.without=[caution]",
            "quant.negative_scales=true",
        ],
    }
    for what, words in steps.items():
        row(what, f"{own_kl(*GPTQ, *short(bench.model), *words):.4f}")


def untied() -> None:
    """The same model, saved as one whose head is a tensor of its own.

    Its stream can be rotated at no cost.
    """
    folder = bench.work / "untied"
    if not folder.exists():
        bench.measure(sys.executable, HERE / "untied.py", downloaded(bench.model), folder)
    scores = bench.score(
        run("untied-best", *bench.standard(), f"model.path={folder}", "quant.effort=best")
    )
    table("Checkpoint", "KL")
    row("`best`, with the head untied", f"{scores['kl']:.4f}")


def budgets(cases: Sequence[tuple[int, int]] = ((64, 4), (16, 3), (16, 5))) -> None:
    table("Windows", "Uniform bits", "Its size", "Its KL", "Size by `fit`", "KL by `fit`", "Ratio")
    for samples, bits in cases:
        job = (
            "export=compressed_tensors",
            "quant.effort=best",
            f"model.path={downloaded(bench.model)}",
            *bench.windows(samples),
        )
        uniform = bench.score(
            run(f"uniform-{bits}", "recipe=gptq", "quant.group_size=64", f"quant.bits={bits}", *job)
        )
        fitted = bench.score(
            run(
                f"fitted-{bits}",
                "recipe=fit",
                f"budget.gb={0.114 if bits == 4 else uniform['bytes'] / 1e9}",
                *job,
            )
        )
        cells = (
            cell
            for each in (uniform, fitted)
            for cell in (f"{each['bytes'] / 1e6:.1f} MB", f"{each['kl']:.4f}")
        )
        row(samples, bits, *cells, f"{fitted['kl'] / uniform['kl']:.2f}")


def python_source() -> Path:
    """The second kind of text."""
    path = bench.work / "code.txt"
    return path if path.exists() else Path(shutil.copy(argparse.__file__, path))


def families() -> None:
    efforts = {
        "`round`": ["quant.effort=round"],
        "`plain`": ["quant.effort=plain"],
        "`full`, no caution": ["quant.without=[caution]"],
        "`best`": ["quant.effort=best"],
    }
    table("Case", *efforts)
    row("GPT-2", *(f"{own_kl(*GPTQ, *short(GPT2), *words):.4f}" for words in efforts.values()))
    table("Granite's windows", "`full`", "`best`")
    for samples in (8, 32):
        job = *GPTQ, *short(GRANITE, samples, 12)
        row(
            samples,
            *(f"{own_kl(*job, f'quant.effort={effort}'):.4f}" for effort in ("full", "best")),
        )


def schemes() -> None:
    table("Model", "Scheme", "KL")
    row(
        "Granite",
        "`quant=fp8_dynamic`",
        f"{own_kl(*short(GRANITE, 8, 4), 'quant=fp8_dynamic'):.4f}",
    )
    for words in ("quant=fp8_dynamic", "quant=w8a8", "recipe=w8a8"):
        row("GPT-2", f"`{words}`", f"{own_kl(*short(GPT2), *words.split()):.4f}")


def llama_cpp_for(model: str, dtype: str = "auto") -> LlamaCpp:
    name = f"{Path(model).name}-{dtype}"
    floats = run(
        f"{name}-floats",
        "recipe=convert",
        "export=gguf",
        f"model.path={downloaded(model)}",
        f"dtype={dtype}",
    )
    return LlamaCpp(floats / "model.gguf", bench.work / f"{name}-llama.cpp")


def beside_llama_quantize(
    judge: LlamaCpp, what: str, ours: Path, mix: str, *options: str
) -> dict[Path, float]:
    """Also gives each side's file with its KL on WikiText."""
    files = ours / "model.gguf", judge.quantized(mix, bench.valid, 64, *options)
    scores = [[judge.kl(file, text) for file in files] for text in (bench.test, python_source())]
    sizes = " / ".join(f"{file.stat().st_size / 1e6:.1f}" for file in files)
    row(what, sizes, *(f"{own:.4f} / {other:.4f} = {own / other:.2f}" for own, other in scores))
    return dict(zip(files, scores[0], strict=True))


def gguf() -> None:
    for model, mixes in {
        bench.model: ["Q4_0", "Q4_K_M"],
        GPT2: ["Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M"],
    }.items():
        table(
            f"{Path(model).name}: ours / llama-quantize",
            "MB",
            "KL on WikiText",
            "KL on Python source",
        )
        judge, job = (
            llama_cpp_for(model),
            ["recipe=gguf", f"model.path={downloaded(model)}", *bench.windows()],
        )
        for mix in mixes:
            beside_llama_quantize(judge, mix, run("gguf", *job, f"quant.type={mix}"), mix)


def gguf_low() -> None:
    table("GPT-2: ours / llama-quantize", "MB", "KL on WikiText", "KL on Python source")
    judge, job = (
        llama_cpp_for(GPT2),
        ["recipe=gguf", f"model.path={downloaded(GPT2)}", *bench.windows()],
    )
    for mix in os.getenv(
        "MIXES", "IQ2_XXS IQ2_XS IQ2_S IQ2_M Q2_K IQ3_XXS IQ3_XS IQ3_S IQ3_M Q4_K_M Q6_K"
    ).split():
        ours = run(f"gguf-{mix}", *job, f"quant.type={mix}", FINE_TABLE)
        beside_llama_quantize(judge, mix, ours, mix, *PEERS_FINE_TABLE)


def imatrix() -> None:
    """Each importance matrix is of the same 8 windows.

    In bfloat16, llama.cpp takes many times as long.
    """
    table(
        "KL on WikiText, as Q4_K_M",
        "llama-quantize, llama-imatrix's",
        "llama-quantize, ours",
        "`quant.imatrix`",
    )
    for model in (GPT2, GRANITE):
        judge, name = llama_cpp_for(model, "float16"), Path(model).name
        theirs = judge.quantized("Q4_K_M", bench.valid, 8)
        job = "recipe=gguf", f"model.path={downloaded(model)}"
        measured = run(
            f"{name}-imatrix", *job, "quant.effort=round", "export.imatrix=true", *bench.windows(8)
        )
        call(
            *judge.quantize_command(
                "Q4_K_M", measured / "imatrix.gguf", with_ours := judge.folder / "with-ours.gguf"
            )
        )
        rounded = (
            run(f"{name}-rounded", *job, f"quant.imatrix={judge.imatrix}", f"quant.like={theirs}")
            / "model.gguf"
        )
        scoring = (
            f"evaluate.reference={downloaded(model)}",
            f"evaluate.path={bench.test}",
            "evaluate.samples=6",
        )
        row(
            name,
            *(
                f"{own_kl(f'model.path={file}', *scoring):.4f}"
                for file in (theirs, with_ours, rounded)
            ),
        )


def thrift() -> None:
    table("GPT-2, KL on WikiText", "Rounded", "Solved")
    judge = llama_cpp_for(GPT2)
    for mix in ("Q6_K", "Q8_0"):
        job = (
            "recipe=gguf",
            f"quant.type={mix}",
            FINE_TABLE,
            f"model.path={downloaded(GPT2)}",
            *bench.windows(16),
        )
        efforts = ["quant.effort=round"], ["quant.effort=fast", "quant.without=[thrift]"]
        row(
            mix,
            *(
                f"{judge.kl(run('thrift', *job, *words) / 'model.gguf', bench.test):.5f}"
                for words in efforts
            ),
        )


def gguf_budget() -> None:
    table("Ours / llama-quantize's Q4_K_M", "MB", "KL on WikiText", "KL on Python source")
    job = "recipe=fit", "export=gguf", f"model.path={downloaded(bench.model)}", *bench.windows()
    beside_llama_quantize(
        llama_cpp_for(bench.model),
        "`budget.gb=0.1055`",
        run("gguf-fitted", *job, "budget.gb=0.1055"),
        "Q4_K_M",
    )


PARTS = {
    part.__name__: part
    for part in (
        four_bits,
        peers,
        q4_k_m,
        ladder,
        own_answers,
        large,
        few_tokens,
        first_tokens,
        mlx,
        quality,
        defaults,
        standard,
        method,
        untied,
        families,
        schemes,
        float4,
        budgets,
        gguf,
        gguf_low,
        gguf_budget,
        imatrix,
        thrift,
    )
}
bench = Bench(__doc__, list(PARTS))
if __name__ == "__main__":
    for part in bench.parts:
        PARTS[part]()
