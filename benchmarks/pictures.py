"""What calibrating on drawn pictures gains on real photographs, and what it costs on text.

usage: pictures.py PHOTOGRAPHS WORK_FOLDER [SEED...]

PHOTOGRAPHS is the folder skimage/data of scikit-image. The answers are the float model's own.
"""

import json
import sys
from pathlib import Path

import torch
from common import downloaded, row, table
from PIL import Image
from transformers import (
    AutoModelForImageTextToText,
    AutoTokenizer,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
)

import quantkiln

MODEL = downloaded("HuggingFaceTB/SmolVLM-256M-Instruct")
NAMES = (
    "astronaut.png", "camera.png", "chelsea.png", "coffee.png", "coins.png",
    "hubble_deep_field.jpg",
    "motorcycle_left.png", "rocket.jpg",
)  # fmt: skip
QUESTION, ANSWER_TOKENS = "Describe this image in detail.", 128
FOUR_BITS = {
    "model.path": MODEL,
    "quant.group_size": 64,
    "export": "compressed_tensors",
    "evaluate.enabled": False,
}


def write_chats(photographs: Path, file: Path) -> None:
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    processor = Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(MODEL),
        AutoTokenizer.from_pretrained(MODEL),
        image_seq_len=64,
        chat_template=json.loads((MODEL / "chat_template.json").read_bytes())["chat_template"],
    )
    rows = []
    for path in (photographs / name for name in NAMES):
        parts = [
            {"type": "image", "path": str(path.absolute())},
            {"type": "text", "text": QUESTION},
        ]
        question = {"role": "user", "content": parts}
        prompt = processor.apply_chat_template([question], add_generation_prompt=True)
        inputs = processor(
            text=prompt, images=[Image.open(path).convert("RGB")], return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False)
        answer = processor.decode(
            ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        ).strip()
        rows.append(json.dumps({"messages": [question, {"role": "assistant", "content": answer}]}))
    file.write_text("\n".join(rows), "utf-8")


def kl_by_kind(name: str, options: dict[str, object]) -> dict[str, float]:
    output = quantkiln.run("gptq", FOUR_BITS | options | {"output": work / name}, quiet=True).output
    scoring = {
        "model.path": output,
        "evaluate.path": ["mixed", str(chats)],
        "output": work / f"{name}, scored",
    }
    kinds = quantkiln.run("evaluate", scoring, quiet=True).metrics["kinds"]
    return {kind: figures["kl"] for kind, figures in kinds.items()}


work = Path(sys.argv[2])
work.mkdir(parents=True, exist_ok=True)
if not (chats := work / "photographs.jsonl").exists():
    write_chats(Path(sys.argv[1]), chats)
cases: dict[str, dict[str, object]] = {"rounded": {"quant.effort": "round"}}
for seed in map(int, sys.argv[3:] or (0, 1)):
    cases |= {
        f"text alone, seed {seed}": {"data.pictures": 0, "seed": seed},
        f"default, seed {seed}": {"seed": seed},
    }
table("SmolVLM-256M-Instruct, INT4", "KL on photographs", "On drawn pictures", "On text")
for name, options in cases.items():
    kl = kl_by_kind(name, options)
    photographs, drawn = kl.pop("photographs"), kl.pop("pictures")
    row(name, f"{photographs:.4f}", f"{drawn:.4f}", f"{sum(kl.values()) / len(kl):.4f}")
