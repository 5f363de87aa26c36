"""The tables of docs/accuracy.md."""

import argparse
import json
import re
from pathlib import Path

from common import GRANITE, QUANTKILN, Bench, downloaded, row, table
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


def scored_row(what: str, folder: Path, *more: object) -> None:
    scores = bench.score(folder)
    row(what, f"{scores['kl']:.4f}", f"{scores['perplexity']:.2f}", f"{scores['bytes'] / 1e6:.0f} MB", *more)


def standard() -> None:
    table("Checkpoint", "KL", "Perplexity", "Size", "KL by `evaluate`")
    if not (bench.work / "peer-gptq/config.json").exists():
        bench.measure(*bench.peer_gptq())
    model = downloaded(bench.model)
    fp8 = ["recipe=fp8", f"model.path={model}"]
    folders = {
        "llm-compressor 0.15.0, GPTQ": bench.work / "peer-gptq",
        "`recipe=gptq`": run("full", *bench.standard()),
        "`recipe=fp8`": run("fp8", *fp8),
        "`recipe=fp8 quant=fp8_static kv=fp8`": run("static", *fp8, "quant=fp8_static", "kv=fp8", *bench.windows()),
    }
    for what, folder in folders.items():
        kl = own_kl(f"model.path={folder}", f"evaluate.path={bench.test}", f"evaluate.reference={model}")
        scored_row(what, folder, f"{kl:.4f}")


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
    (path := bench.work / "code.txt").write_text(Path(argparse.__file__).read_text("utf-8"))
    return path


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
    efforts({"GPT-2": short(GPT2), "Granite, 32 experts": short(GRANITE, 8, 4)}, "round", "plain", "full")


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


PARTS = {part.__name__: part for part in (standard, method, elsewhere, families, schemes, gguf)}
bench = Bench(__doc__, list(PARTS))
for part in bench.parts:
    PARTS[part]()
