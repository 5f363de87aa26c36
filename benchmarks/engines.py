"""Loads tiny checkpoints in vLLM and in transformers, and writes the table in docs/engines.md. `make engines` runs it.

usage: engines.py VLLM_PYTHON [WORD ...]    With words, only the cells whose name has one, and no table is written.
"""

import io
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stderr
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from engine_cases import ENGINES, FAMILIES, ON_EVERY_FAMILY, ON_LLAMA, PROCESSOR, keys_for
from families import CALIBRATION, command
from huggingface_hub import snapshot_download
from tiny_models import auto_class, build_tiny

from stages.engines import vllm_question
from stages.engines.agreement import TOP, agreement, question_about
from stages.formats.checkpoint import open_checkpoint
from stages.formats.format import Source

HERE = Path(__file__).resolve().parent
WORK, PAGE = HERE.parent / ".engines/work", HERE.parent / "docs/engines.md"
START, END = "<!-- make engines -->\n", "<!-- end -->\n"
FLOAT = "quant=none export=hf"
RIGHT, STAND_IN, PREDICTED, NOT_HERE = "right", "stand-in", "predicted", "not here"
WRONG, REFUSED = "**loads and is wrong**", "**refused, unpredicted**"


@cache
def server() -> subprocess.Popen[str]:
    arguments = [sys.argv[1], HERE / "vllm_server.py", vllm_question.__file__]
    with (WORK / f"server{os.getpid()}.log").open("w") as log:
        return subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)


def from_vllm(folder: Path, question: dict[str, Any], stand_ins: bool) -> dict[str, Any]:
    (exchange := folder.parent / f"stand_ins={stand_ins}").mkdir()
    (exchange / "question.json").write_text(json.dumps(question | {"stand_ins": stand_ins}))
    print(exchange, file=server().stdin, flush=True)
    if not server().stdout.readline():
        raise RuntimeError(f"vLLM does not start. Its log is in {WORK}.")
    answer = exchange / "answer.json"
    return json.loads(answer.read_text()) if answer.exists() else {"error": "it crashed"}


def from_transformers(folder: Path, question: dict[str, Any], _stand_ins: bool) -> dict[str, Any]:
    try:
        with torch.no_grad(), redirect_stderr(io.StringIO()):  # compressed-tensors draws progress bars
            model = auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder)
            top = model(input_ids=torch.tensor([question["tokens"]])).logits[0, :-1].float().log_softmax(-1).topk(TOP)
    except Exception as error:
        return {"error": repr(error)}
    rows = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    return {"dtype": "bfloat16", "rows": [list(zip(*row, strict=True)) for row in rows]}


def outcome(engine: str, folder: Path, tp: int, is_predicted: bool) -> tuple[str, str]:
    store, _ = open_checkpoint(Source.at(folder))
    question, ask = question_about(store, folder, tp), from_vllm if engine == "vllm" else from_transformers
    for stand_ins in (False, True) if engine == "vllm" else (False,):
        answer = ask(folder, question, stand_ins)
        found = None if "error" in answer else agreement(store, question | answer)
        detail = f"{found.distance:.3g} of {found.allowed:.3g}" if found else " ".join(answer["error"].split())[:200]
        if found and found.holds:
            return "**right, against the prediction**" if is_predicted else STAND_IN if stand_ins else RIGHT, detail
    return PREDICTED if is_predicted else WRONG if found else REFUSED, detail


def tried(case: tuple[str, str]) -> dict[str, str]:
    (family, keys), found = case, {}
    folder = WORK / family / "".join(each if each.isalnum() else "_" for each in keys) / "checkpoint"
    shutil.rmtree(folder.parent, ignore_errors=True)
    data = f"data.path={WORK}/data.jsonl data.seq_len=48 data.samples=16 cache.enabled=false"
    effort = " quant.effort=round" if "quant=gptq" in keys and "desc_act" not in keys else ""
    code, text = command(f"run recipe=base model.path={WORK / family / 'model'} {keys}{effort} {data} output={folder}")
    if code:
        raise RuntimeError(text)
    (facts,) = json.loads((folder / "quantkiln.json").read_text())["checkpoints"].values()
    for engine in ENGINES:
        is_predicted = bool(facts["engines"].get(engine, True))
        found[engine], detail = outcome(engine, folder, facts["tp"], is_predicted)
        print(f"{family} {keys} in {engine}: {found[engine]} ({detail})", flush=True)
    return found


def tables(results: dict[tuple[str, str], dict[str, str]]) -> str:
    def cell(family: str, keys: str, engine: str) -> str:
        """Where the engine cannot run the float model either, nothing is known."""
        found = results[family, keys][engine]
        return found if results[family, FLOAT][engine] == RIGHT or "**" not in found else NOT_HERE

    rows = [["Llama, with", "vLLM", "transformers"], ["---"] * 3]
    rows += [[f"`{keys}`", *(cell("llama", keys, engine) for engine in ENGINES)] for keys in ON_LLAMA]
    rows += [[], ["vLLM / transformers", *ON_EVERY_FAMILY], ["---"] * (len(ON_EVERY_FAMILY) + 1)]
    for family in FAMILIES:
        cells = ([cell(family, keys_for(family, column), engine) for engine in ENGINES] for column in ON_EVERY_FAMILY)
        rows.append([family, *map(" / ".join, cells)])
    return "".join(f"| {' | '.join(row)} |\n" if row else "\n" for row in rows)


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    cases = [(family, FLOAT) for family in FAMILIES] + [("llama", keys) for keys in ON_LLAMA if keys != FLOAT]
    cases += [(family, keys_for(family, column)) for family in FAMILIES for column in ON_EVERY_FAMILY]
    words = sys.argv[2:]
    cases = [case for case in dict.fromkeys(cases) if not words or any(word in " ".join(case) for word in words)]
    for family in {family for family, _ in cases}:
        build_tiny(WORK / family / "model", family, **FAMILIES[family][1])
        if "vision_config" in FAMILIES[family][1]:
            snapshot_download(
                PROCESSOR, allow_patterns=["tokenizer*", "*processor_config.json"], local_dir=WORK / family / "model"
            )
    (WORK / "data.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in CALIBRATION.tolist()))
    with multiprocessing.get_context("fork").Pool() as pool:
        results = dict(zip(cases, pool.map(tried, cases, chunksize=1), strict=True))
    if not words:
        before, _, rest = PAGE.read_text().partition(START)
        PAGE.write_text(before + START + (text := tables(results)) + END + rest.partition(END)[2])
        sys.exit("Some cells are faults." if "**" in text else 0)


if __name__ == "__main__":
    main()
