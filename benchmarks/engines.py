"""Has vLLM, transformers and llama.cpp judge tiny checkpoints, and writes the tables in
docs/engine-tables.md.

usage: engines.py VLLM_PYTHON [WORD ...] With words, only the cells whose name has one, and those
never tried.
"""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import pairs
import torch
import transformers
from engine_cases import ALONE, ENGINES, FAMILIES, FLOAT, ON_EVERY_FAMILY, PROCESSOR, SEES, keys_for
from families import CALIBRATION, command
from huggingface_hub import snapshot_download
from llama_cpp import PROGRAMS
from tiny_models import build_tiny

from stages.engines import vllm_question
from stages.engines.agreement import TOP, agreement, question_about
from stages.engines.verdict import FAILS, LOADS, UNKNOWN
from stages.formats.checkpoint import open_checkpoint
from stages.formats.format import Source

HERE = Path(__file__).resolve().parent
WORK, PAGE = HERE.parent / ".engines/work", HERE.parent / "docs/engine-tables.md"
RESULTS = WORK / "results.json"
START, END = "<!-- make engines -->\n", "<!-- end -->\n"
STAND_IN, REFUSED = f"{LOADS}¹", "refused while planning"
Cell = tuple[str, str]  # what planning said, and what the engine did


@cache
def server() -> subprocess.Popen[str]:
    arguments = [sys.argv[1], HERE / "vllm_server.py", vllm_question.__file__]
    with (WORK / f"server{os.getpid()}.log").open("w") as log:
        return subprocess.Popen(
            arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
        )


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
        logits = pairs.loaded(folder)(input_ids=torch.tensor([question["tokens"]])).logits
    except Exception as error:
        return {"error": repr(error)}
    top = logits[0, :-1].float().log_softmax(-1).topk(TOP)
    rows = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    return {"dtype": "bfloat16", "rows": [list(zip(*row, strict=True)) for row in rows]}


def unguarded(folder: Path) -> Path:
    """Without the key that keeps transformers out, so that it shows whether that is needed."""
    config = json.loads(
        (shutil.copytree(folder, copy := folder.with_name("unguarded")) / "config.json").read_text()
    )
    config.pop("transformers_weights", None)
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def outcome(engine: str, folder: Path, tp: int) -> tuple[str, str]:
    if engine == "llama_cpp":
        code, text = command(f"verify {folder} --engine llama_cpp --engine-path {PROGRAMS}")
        return FAILS if code else LOADS, " ".join(text.split())[:200]
    store = open_checkpoint(Source.at(folder))
    question = question_about(store, folder, tp)
    for stand_ins in (False, True) if engine == "vllm" else (False,):
        ask, given = (
            (from_vllm, folder) if engine == "vllm" else (from_transformers, unguarded(folder))
        )
        answer = ask(given, question, stand_ins)
        found = None if "error" in answer else agreement(store, question | answer)
        detail = (
            f"{found.distance:.3g} of {found.allowed:.3g}"
            if found
            else " ".join(answer["error"].split())[:200]
        )
        if found and found.holds:
            return STAND_IN if stand_ins else LOADS, detail
    if "on CPU requires" in detail:  # what this processor lacks says nothing of the files
        return UNKNOWN, detail
    return FAILS, ("it is wrong: " if found else "") + detail


def judged(name: str, folder: Path, engines: list[str]) -> dict[str, Cell]:
    facts, found = json.loads((folder / "quantkiln.json").read_text())["checkpoints"]["."], {}
    for engine in filter(facts["engines"].__contains__, engines):
        said, (did, detail) = (
            facts["engines"][engine]["answer"],
            outcome(engine, folder, facts["tp"]),
        )
        # Where transformers is wrong without failing, only the key in the config protects a user.
        is_guarded = (
            engine == "transformers"
            and "transformers_weights" in (folder / "config.json").read_text()
        )
        found[engine] = (
            LOADS if "wrong" in detail and engine == "transformers" and not is_guarded else said,
            did,
        )
        print(
            f"{'FAULT ' * is_fault(found[engine])}{name} in {engine}: said {said}, {did} "
            f"({detail})",
            flush=True,
        )
    return found


def is_fault(cell: Cell) -> bool:
    return UNKNOWN not in cell and not cell[1].startswith(cell[0])


def tried(case: tuple[str, str] | pairs.Case) -> dict[str, Cell]:
    shutil.rmtree(
        work := WORK / "cases" / "".join(c if c.isalnum() else "_" for c in " ".join(case)), True
    )
    if isinstance(case, pairs.Case):
        if not (made := pairs.written(case, WORK / "traits" / case.trait, work)):
            print(f"{case}: {REFUSED}{', though plausible' * case.is_plausible}", flush=True)
            return {}
        found = judged(str(case), made[0], [*ENGINES, "llama_cpp"])
        if found.get("transformers") == (LOADS, LOADS) and (
            fault := pairs.fault_in_transformers(case, *made)
        ):
            print(f"FAULT {case} in transformers: {fault}", flush=True)
            found["transformers"] = LOADS, FAILS
        return found
    family, keys = case
    data = (
        f"data.path={WORK}/data.jsonl data.seq_len=48 data.samples=16 cache.enabled=false "
        f"evaluate.enabled=false"
    )
    recipe = (
        ""
        if "recipe=" in keys
        else "recipe=base " + "quant.effort=round" * ("gptq q" in keys and "desc" not in keys)
    )
    code, text = command(
        f"run {recipe} model.path={WORK / family / 'model'} {keys} {data} output={work / 'out'}"
    )
    if code and "vLLM misreads" in text:  # which is refused, so there is nothing to load
        return dict.fromkeys(ENGINES, (FAILS, FAILS))
    if code:
        raise RuntimeError(text)
    return judged(" ".join(case), work / "out", list(ENGINES))


def tables(results: dict[Any, dict[str, Cell]]) -> str:
    def cell(family: str, keys: str, engine: str) -> str:
        """Where this build of the engine cannot run the float model either, nothing is known."""
        found = results[family, keys][engine]
        if results[family, FLOAT][engine][1] == FAILS and found[1] == FAILS and found[0] != FAILS:
            return UNKNOWN
        return f"**said {found[0]}, and {found[1]}**" if is_fault(found) else found[1]

    rows: list[list[str]] = []
    for family, each in ALONE.items():
        rows += [[f"{family}, with", "vLLM", "transformers"], ["---"] * 3]
        rows += [
            *([f"`{keys}`", *(cell(family, keys, engine) for engine in ENGINES)] for keys in each),
            [],
        ]
    rows += [["vLLM / transformers", *ON_EVERY_FAMILY], ["---"] * (len(ON_EVERY_FAMILY) + 1)]
    for family in FAMILIES:
        cells = (
            [cell(family, keys_for(family, column), engine) for engine in ENGINES]
            for column in ON_EVERY_FAMILY
        )
        rows.append([family, *map(" / ".join, cells)])
    paired = [found for case, found in results.items() if isinstance(case, pairs.Case)]
    title = (
        f"Of {len(paired)} jobs by pairs, {sum(not found for found in paired)} are "
        f"{REFUSED}. Of the rest"
    )
    rows += [[], [title, LOADS, STAND_IN, FAILS, UNKNOWN], ["---"] * 5]
    for engine in (*ENGINES, "llama_cpp"):
        cells = [found[engine] for found in paired if engine in found]
        counts = Counter(UNKNOWN if (said, did) == (UNKNOWN, FAILS) else did for said, did in cells)
        faults = (
            f" **and {count} against what was said**"
            if (count := sum(map(is_fault, cells)))
            else ""
        )
        rows.append(
            [
                f"`{engine}`{faults}",
                *(str(counts[each]) for each in (LOADS, STAND_IN, FAILS, UNKNOWN)),
            ]
        )
    return "".join(f"| {' | '.join(row)} |\n" if row else "\n" for row in rows)


def with_processor(folder: Path) -> None:
    snapshot_download(
        PROCESSOR, allow_patterns=["tokenizer*", "*processor_config.json"], local_dir=folder
    )


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    cases = [(family, FLOAT) for family in FAMILIES] + [
        (name, keys) for name in ALONE for keys in ALONE[name]
    ]
    cases += [
        (family, keys_for(family, column)) for family in FAMILIES for column in ON_EVERY_FAMILY
    ]
    every, words = list(dict.fromkeys([*cases, *pairs.cases()])), sys.argv[2:]
    known = json.loads(RESULTS.read_text()) if words and RESULTS.exists() else {}
    cases = [
        each
        for each in every
        if " ".join(each) not in known or any(w in " ".join(each) for w in words)
    ]
    for name in {each[0] for each in cases}:
        if name in FAMILIES:
            folder = build_tiny(WORK / name / "model", name, **FAMILIES[name][1])
        else:
            folder = pairs.build_trait(
                WORK / "traits" / name, name, **SEES if name == "vision" else {}
            )
        if name in ("idefics3", "vision"):
            with_processor(folder)
    (WORK / "data.jsonl").write_text(
        "".join(json.dumps({"input_ids": row}) + "\n" for row in CALIBRATION.tolist())
    )
    with multiprocessing.get_context("fork").Pool() as pool:
        for case, found in zip(cases, pool.imap(tried, cases), strict=True):
            known[" ".join(case)] = found
            RESULTS.write_text(json.dumps(known))
    text = tables(
        {
            each: {name: tuple(cell) for name, cell in known[" ".join(each)].items()}
            for each in every
        }
    )
    before, _, rest = PAGE.read_text().partition(START)
    PAGE.write_text(before + START + text + END + rest.partition(END)[2])
    sys.exit("Some cells are faults." if "**" in text else 0)


if __name__ == "__main__":
    main()
