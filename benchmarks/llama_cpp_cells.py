"""Has llama.cpp judge tiny GGUF files of each family, and writes that table in docs/engines.md."""

import json
import sys

from common import HERE
from families import CALIBRATION, command
from llama_cpp import PROGRAMS
from tiny_models import build_tiny

from stages.models.demo import write_byte_tokenizer

WORK, PAGE = HERE.parent / ".engines/work/gguf", HERE.parent / "docs/engines.md"
START, END = "<!-- llama.cpp -->\n", "<!-- end of llama.cpp -->\n"
WIDE = {"hidden_size": 256, "intermediate_size": 256}  # so that K types apply
GEMMA = {"query_pre_attn_scalar": 32, "head_dim": 32}
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen3", "granite", "granitemoe", "phi3"), WIDE),
    "qwen3_moe": WIDE | {"norm_topk_prob": True},
    "gemma3_text": GEMMA,
    "gpt2": {"n_embd": 256},
}
COLUMNS = {
    "float": "quant=none",
    "`Q4_K_M`": "quant=gguf",
    "`IQ4_XS`, rounded": "quant=gguf quant.type=IQ4_XS quant.effort=round",
    "`quant=gptq`": "quant=gptq quant.group_size=32 quant.effort=round",
}


def cell(family: str, keys: str) -> str:
    model, output = WORK / family, WORK / "checkpoint"
    data = f"data.path={WORK}/data.jsonl data.seq_len=48 data.samples=16 cache.enabled=false"
    code, text = command(f"run recipe=base export=gguf model.path={model} {keys} {data} output={output} overwrite=true")
    if not code:
        code, text = command(f"verify {output} --against {model} --engine llama_cpp --engine-path {PROGRAMS}")
    print(f"{family} {keys}: {text.strip()}", flush=True)
    return "**fault**" if code else "loads"


WORK.mkdir(parents=True, exist_ok=True)
(WORK / "data.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in CALIBRATION.tolist()))
rows = [["llama.cpp", *COLUMNS], ["---"] * (len(COLUMNS) + 1)]
for family, changes in FAMILIES.items():
    write_byte_tokenizer(build_tiny(WORK / family, family, **changes))
    rows.append([family, *(cell(family, keys) for keys in COLUMNS.values())])
before, _, rest = PAGE.read_text().partition(START)
PAGE.write_text(
    before + START + (table := "".join(f"| {' | '.join(row)} |\n" for row in rows)) + END + rest.partition(END)[2]
)
sys.exit("Some cells are faults." if "**" in table else 0)
