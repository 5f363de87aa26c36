"""What the benchmarks share: the standard workload, and whole processes with their time and memory.

Nothing here imports torch, as a child's peak memory starts at its parent's.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
SMOL = "HuggingFaceTB/SmolLM2-135M"
GPT2, WIDE_SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUANTKILN = (sys.executable, "-m", "quantkiln")


class Measure(NamedTuple):
    seconds: float
    memory: int  # peak resident bytes
    cpu_seconds: float


class Bench:
    def __init__(self, description: str, parts: list[str]) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(parts)} (default: all)")
        parser.add_argument(
            "--work", type=Path, default=HERE.parent / ".bench", help="room for models and outputs"
        )
        parser.add_argument("--model", default=SMOL, help="another model for the standard workload")
        parser.add_argument(
            "--wikitext",
            type=Path,
            default=HERE.parents[1] / "shared/data/wikitext-2",
            help="a folder with valid.txt and test.txt of word-level WikiText-2",
        )
        options = parser.parse_args()
        if unknown := set(options.parts) - set(parts):
            parser.error(f"no such part: {', '.join(unknown)}")
        self.valid, self.test = (options.wikitext / name for name in ("valid.txt", "test.txt"))
        if not (self.valid.is_file() and self.test.is_file()):
            parser.error(
                f"{options.wikitext} needs valid.txt and test.txt. Name their folder with "
                f"--wikitext."
            )
        self.parts, self.work, self.model = options.parts or parts, options.work, options.model
        self.work.mkdir(parents=True, exist_ok=True)
        os.environ.pop(
            "PYTHONDONTWRITEBYTECODE", None
        )  # no side is to pay for compiling its source at each start

    def windows(self, samples: int = 64) -> list[str]:
        """Of WikiText. The run does not score itself, as its peers do not."""
        data = [
            f"data.path={self.valid}",
            f"data.samples={samples}",
            "data.seq_len=512",
            "data.shuffle=false",
        ]
        return [*data, "evaluate.enabled=false"]

    def standard(self) -> list[str]:
        scheme = ["recipe=gptq", "quant.group_size=64", "export=compressed_tensors"]
        return [*scheme, f"model.path={downloaded(self.model)}", *self.windows()]

    def score(self, checkpoint: Path, *texts: Path, model: str | None = None) -> dict[str, float]:
        """Through transformers. Without texts, on the standard windows of the test text."""
        arguments = downloaded(model or self.model), checkpoint, self.work, *(texts or [self.test])
        scores: dict[str, float] = json.loads(
            output_of(sys.executable, HERE / "score.py", *arguments)
        )
        return scores

    def measure(self, *command: object) -> Measure:
        with (log := self.work / "last.log").open("w") as file:
            started = time.perf_counter()
            child = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file)
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read_text()[-2000:]}")
        return Measure(
            time.perf_counter() - started, usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime
        )


def peer_command(
    name: str, model: Path, output: Path, text: Path, *options: object
) -> list[object]:
    """Of a peer that make has installed."""
    script = HERE / "peers" / f"by_{name.replace('-', '_')}.py"
    return [HERE.parent / ".bench" / name / "bin/python", script, model, output, text, *options]


def output_of(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def downloaded(model: str) -> Path:
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.jinja", "model*.safetensors"]
    return Path(
        model
        if Path(model).is_dir()
        else snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*")
    )


def table(*header: str) -> None:
    print()
    row(*header)
    row(*["---"] * len(header))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
