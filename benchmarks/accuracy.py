"""The tables of docs/accuracy.md."""

import argparse
import json
import re
from pathlib import Path

from common import GRANITE, QUANTKILN, Bench, downloaded, row, table

GPT2 = "openai-community/gpt2"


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


def method() -> None:
    table("Method", "KL", "Perplexity", "Size")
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
        scored_row(what, run("step", *bench.standard(), *words))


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


def elsewhere() -> None:
    table("Case", "`round`", "`plain`", "`full`")
    (code := bench.work / "code.txt").write_text(Path(argparse.__file__).read_text("utf-8"))
    smol, test = [f"model.path={downloaded(bench.model)}", "quant.group_size=64"], f"evaluate.path={bench.test}"
    chat = [f"data.path={conversations(bench.valid)}", "data.samples=32", f"evaluate.path={conversations(bench.test)}"]
    cases = {
        "GPT-2": [f"model.path={downloaded(GPT2)}", *bench.windows(32), test],
        "SmolLM2, scored on Python source": [*smol, *bench.windows(), f"evaluate.path={code}"],
        "SmolLM2 at 3 bits": [*smol, "quant.bits=3", *bench.windows(32), test],
        "SmolLM2 on 2 samples": [*smol, *bench.windows(2), test],
        "SmolLM2-Instruct on chat": [f"model.path={downloaded(bench.model + '-Instruct')}", smol[1], *chat],
        "Granite (32 experts) on 16 samples": [f"model.path={downloaded(GRANITE)}", *bench.windows(16), test],
    }
    for what, words in cases.items():
        efforts = (f"quant.effort={effort}" for effort in ("round", "plain", "full"))
        row(what, *(f"{own_kl('quant=gptq', *words, effort, 'evaluate.samples=8'):.4f}" for effort in efforts))


def schemes() -> None:
    table("Model", "Scheme", "KL")
    cases = [
        (GPT2, "quant=fp8_dynamic"), (GPT2, "quant=w8a8"), (GPT2, "recipe=w8a8"), (GPT2, "quant=fp8_block"),
        (GPT2, "quant=nvfp4 quant.effort=round"), (GPT2, "quant=nvfp4"),
        (GPT2, "quant=mxfp4 quant.effort=round"), (GPT2, "quant=mxfp4"), (GRANITE, "quant=fp8_dynamic"),
    ]  # fmt: skip
    for model, words in cases:
        scored = f"evaluate.path={bench.test}", "evaluate.samples=8"
        kl = own_kl(f"model.path={downloaded(model)}", *words.split(), *bench.windows(16), *scored)
        row("GPT-2" if model == GPT2 else "Granite", f"`{words}`", f"{kl:.4f}")


PARTS = {part.__name__: part for part in (standard, method, elsewhere, schemes)}
bench = Bench(__doc__, list(PARTS))
for part in bench.parts:
    PARTS[part]()
