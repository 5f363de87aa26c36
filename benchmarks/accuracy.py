"""The tables of docs/accuracy.md."""

import argparse
import json
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from common import GRANITE, HERE, QUANTKILN, Bench, downloaded, row, table
from frontier import draw, keep_point
from llama_cpp import LlamaCpp

GPT2 = "openai-community/gpt2"
GPTQ = "quant=gptq", "quant.group_size=64"


def run(name: str, *words: object) -> Path:
    """The cache makes a repeated benchmark short."""
    output = bench.work / name
    bench.measure(*QUANTKILN, "run", *words, f"output={output}", "overwrite=true", f"cache.dir={bench.work / 'kept'}")
    return output


def own_kl(*words: object) -> float:
    manifest = run("scored", "recipe=evaluate", *words) / "quantkiln.json"
    return float(json.loads(manifest.read_text())["metrics"]["kl"])


def seconds_of(folder: Path) -> float:
    return float(json.loads((folder / "quantkiln.json").read_text())["seconds"])


def by_peer(name: str, *options: object) -> tuple[Path, float]:
    """Its checkpoint and its seconds, both kept for the next time."""
    output, timed = bench.work / f"by-{name}", bench.work / f"by-{name}.seconds"
    if not timed.exists():
        timed.write_text(str(bench.measure(*bench.peer(name, downloaded(bench.model), output, *options)).seconds))
    folder = next(output.rglob("config.json")).parent
    if name == "gptqmodel":  # transformers reads its files only with its own kernels; this changes no value
        folder = run("converted", "recipe=convert", f"model.path={folder}")
    return folder, float(timed.read_text())


def peers() -> None:
    table("Checkpoint", "KL", "KL on Python source", "Perplexity", "Size", "Time")
    made = {
        "llm-compressor": by_peer("llm-compressor"),
        "GPTQModel": by_peer("gptqmodel"),
        "AutoRound": by_peer("auto-round", "--steps", os.getenv("AUTO_ROUND_STEPS", "200")),
    }
    for effort in ("full", "best"):
        made[effort] = (folder := run(effort, *bench.standard(), f"quant.effort={effort}")), seconds_of(folder)
    for what, (folder, seconds) in made.items():
        scores, code = bench.score(folder), bench.score(folder, python_source())
        size = scores["bytes"]
        row(
            what,
            f"{scores['kl']:.4f}",
            f"{code['kl']:.4f}",
            f"{scores['perplexity']:.2f}",
            f"{size / 1e6:.1f} MB",
            f"{seconds:.0f} s",
        )
        keep_point(bench.work, what, size, scores["kl"])


def standard() -> None:
    table("Checkpoint", "KL", "KL by `evaluate`")
    model = downloaded(bench.model)
    fp8 = ["recipe=fp8", f"model.path={model}"]
    folders = {
        "`recipe=gptq`": run("full", *bench.standard()),
        "`recipe=fp8`": run("fp8", *fp8),
        "`recipe=fp8 quant=fp8_static kv=fp8`": run("static", *fp8, "quant=fp8_static", "kv=fp8", *bench.windows()),
    }
    for what, folder in folders.items():
        kl = own_kl(f"model.path={folder}", f"evaluate.path={bench.test}", f"evaluate.reference={model}")
        row(what, f"{bench.score(folder)['kl']:.4f}", f"{kl:.4f}")


def short(model: str, samples: int = 16, windows: int = 8) -> list[str]:
    """A quarter of the standard workload's text, so that dozens of cases take minutes each on two cores."""
    scored = f"evaluate.path={bench.test}", f"evaluate.samples={windows}"
    return [f"model.path={downloaded(model)}", *bench.windows(samples), *scored]


def method() -> None:
    table("Method", "KL")
    steps = {
        "plain rounding (`quant.effort=round`)": ["quant.effort=round"],
        "GPTQ (`quant.effort=plain`)": ["quant.effort=plain"],
        "+ search": ["quant.effort=fast", "quant.without=[guard,emphasis]"],
        "+ guard and emphasis (`quant.effort=fast`)": ["quant.effort=fast"],
        "+ drift": ["quant.without=[residual]"],
        "+ residual (`quant.effort=full`, the default)": [],
        "+ `quant.negative_scales=true`": ["quant.negative_scales=true"],
    }
    for what, words in steps.items():
        row(what, f"{own_kl(*GPTQ, *short(bench.model), *words):.4f}")


def best() -> None:
    table("Method", "KL")
    steps = {
        "`full` + caution": ["quant.rotate=none", "quant.without=[tokens,rows]"],
        "+ rotated values": ["quant.without=[tokens,rows]"],
        "+ tokens": ["quant.without=[rows]"],
        "+ rows (`quant.effort=best`)": [],
        "`best` at 3 bits": ["quant.bits=3"],
    }
    for what, words in steps.items():
        row(what, f"{own_kl(*GPTQ, *short(bench.model), 'quant.effort=best', *words):.4f}")


def untied() -> None:
    """The same model, saved as one whose head is a tensor of its own. Its stream can be rotated at no cost."""
    folder = bench.work / "untied"
    if not folder.exists():
        bench.measure(sys.executable, HERE / "untied.py", downloaded(bench.model), folder)
    scores = bench.score(run("untied-best", *bench.standard(), f"model.path={folder}", "quant.effort=best"))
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
        uniform = bench.score(run(f"uniform-{bits}", "recipe=gptq", "quant.group_size=64", f"quant.bits={bits}", *job))
        fitted = bench.score(
            run(f"fitted-{bits}", "recipe=fit", f"budget.gb={0.114 if bits == 4 else uniform['bytes'] / 1e9}", *job)
        )
        cells = (cell for each in (uniform, fitted) for cell in (f"{each['bytes'] / 1e6:.1f} MB", f"{each['kl']:.4f}"))
        row(samples, bits, *cells, f"{fitted['kl'] / uniform['kl']:.2f}")
        keep_point(bench.work, f"fit, {samples} windows", fitted["bytes"], fitted["kl"])
        keep_point(bench.work, "best" if samples == 64 else "best, 16 windows", uniform["bytes"], uniform["kl"])


def plot() -> None:
    draw(bench.work, HERE.parent / "docs/frontier.png")


def conversations(text: Path) -> Path:
    """Each article's paragraphs, as the answers to a user who asks about its title."""
    articles = re.split(r"^ = ([^=\n]+) = $", text.read_text("utf-8"), flags=re.MULTILINE)[1:]
    rows = []
    for title, body in zip(articles[::2], articles[1::2], strict=True):
        paragraphs = [line.strip() for line in body.splitlines() if len(line) > 400][:6]
        questions = [f"What do you know about {title}?", "Go on.", *["Tell me more, please."] * 4]
        turns = [turn for pair in zip(questions, paragraphs, strict=False) for turn in pair]
        rows.append([{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)])
    path = bench.work / f"chat-{text.stem}.jsonl"
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in rows if messages))
    return path


def efforts(cases: dict[str, list[str]], *names: str) -> None:
    table("Case", *(f"`{name}`" for name in names))
    for what, words in cases.items():
        row(what, *(f"{own_kl(*GPTQ, *words, f'quant.effort={name}'):.4f}" for name in names))


def python_source() -> Path:
    """The second kind of text."""
    path = bench.work / "code.txt"
    return path if path.exists() else Path(shutil.copy(argparse.__file__, path))


def elsewhere() -> None:
    chat = f"data.path={conversations(bench.valid)}", f"evaluate.path={conversations(bench.test)}"
    cases = {
        "scored on Python source": [*short(bench.model), f"evaluate.path={python_source()}"],
        "3 bits": [*short(bench.model), "quant.bits=3"],
        "2 calibration samples": short(bench.model, samples=2),
        "the Instruct model, on chat": [*short(f"{bench.model}-Instruct"), *chat],
    }
    efforts(cases, "plain", "full")


def families() -> None:
    efforts({"GPT-2": short(GPT2), "Granite, 32 experts": short(GRANITE, 8, 4)}, "round", "plain", "full", "best")


def schemes() -> None:
    table("Model", "Scheme", "KL")
    row("Granite", "`quant=fp8_dynamic`", f"{own_kl(*short(GRANITE, 8, 4), 'quant=fp8_dynamic'):.4f}")
    for words in ("quant=fp8_dynamic", "quant=w8a8", "recipe=w8a8"):
        row("GPT-2", f"`{words}`", f"{own_kl(*short(GPT2), *words.split()):.4f}")


def llama_cpp_for(model: str) -> LlamaCpp:
    name = Path(model).name
    floats = run(f"{name}-floats", "recipe=convert", "export=gguf", f"model.path={downloaded(model)}")
    return LlamaCpp(floats / "model.gguf", bench.work / f"{name}-llama.cpp")


def beside_llama_quantize(judge: LlamaCpp, what: str, ours: Path, mix: str) -> None:
    files = ours / "model.gguf", judge.quantized(mix, bench.valid)
    scores = ([judge.kl(file, text) for file in files] for text in (bench.test, python_source()))
    sizes = " / ".join(f"{file.stat().st_size / 1e6:.1f}" for file in files)
    row(what, sizes, *(f"{own:.4f} / {other:.4f} = {own / other:.2f}" for own, other in scores))


def gguf() -> None:
    for model, mixes in {bench.model: ["Q4_0", "Q4_K_M"], GPT2: ["Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M"]}.items():
        table(f"{Path(model).name}: ours / llama-quantize", "MB", "KL on WikiText", "KL on Python source")
        judge, job = llama_cpp_for(model), ["recipe=gguf", f"model.path={downloaded(model)}", *bench.windows()]
        for mix in mixes:
            beside_llama_quantize(judge, mix, run("gguf", *job, f"quant.type={mix}"), mix)


def gguf_budget() -> None:
    table("Ours / llama-quantize's Q4_K_M", "MB", "KL on WikiText", "KL on Python source")
    job = "recipe=fit", "export=gguf", f"model.path={downloaded(bench.model)}", *bench.windows()
    beside_llama_quantize(
        llama_cpp_for(bench.model), "`budget.gb=0.1055`", run("gguf-fitted", *job, "budget.gb=0.1055"), "Q4_K_M"
    )


PARTS = {
    part.__name__: part
    for part in (peers, standard, method, best, untied, elsewhere, families, schemes, budgets, gguf, gguf_budget, plot)
}
bench = Bench(__doc__, list(PARTS))
if __name__ == "__main__":
    for part in bench.parts:
        PARTS[part]()
