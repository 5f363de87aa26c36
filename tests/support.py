"""Small models, and the command line run in this process."""

import io
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pipeline.plan import make_plan
from quantkiln.cli import dispatch
from quantkiln.compose.job import compose
from quantkiln.compose.overrides import parse
from stages.families.demo import write_byte_tokenizer
from stages.formats.checkpoint import open_checkpoint
from stages.formats.format import Source
from stages.formats.trtllm.reader import RankFiles
from stages.formats.trtllm.simulator import Simulator

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference folder is absent")
VOCAB = 259  # odd, so that every split pads it
IDS = torch.randint(VOCAB, (8, 64), generator=torch.Generator().manual_seed(1))
MANY = torch.randint(VOCAB, (32, 64), generator=torch.Generator().manual_seed(2))

_DENSE = {
    "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 8,
    "num_key_value_heads": 2, "max_position_embeddings": 256, "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0},
}  # fmt: skip
_EXPERTS = {"intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 2}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
FAMILIES = {
    "llama": _DENSE,
    "mistral": _DENSE | {"sliding_window": None},
    "qwen2": _DENSE | {"tie_word_embeddings": True},
    "qwen3": _DENSE | {"head_dim": 64},
    "mixtral": _DENSE | _EXPERTS,
    "granite": _DENSE | _GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": _DENSE | _GRANITE | _EXPERTS | {"tie_word_embeddings": True},
    "gpt2": {"n_embd": 256, "n_layer": 3, "n_head": 8, "n_positions": 130, "n_inner": 512},
    "dbrx": {
        "d_model": 256, "n_heads": 8, "n_layers": 3, "max_seq_len": 256,
        "rope_parameters": _DENSE["rope_parameters"],
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 2.0, "rope_theta": 50000.0},
        "ffn_config": {"ffn_hidden_size": 128, "moe_num_experts": 4, "moe_top_k": 2},
    },
}  # fmt: skip
EXPERT_FAMILIES = ("mixtral", "granitemoe", "dbrx")


def build_model(folder, family, dtype=torch.bfloat16, **changes):
    settings = {
        "vocab_size": VOCAB,
        "bos_token_id": 0,
        "eos_token_id": 0,
        **FAMILIES.get(family, {}),
        **changes,
    }
    for own_name in settings.keys() & {"n_layer", "n_layers"}:
        settings[own_name] = settings.pop("num_hidden_layers", settings[own_name])
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings)
    )
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_norm = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = (0.5 * noise).exp() if is_norm else 0.04 * noise
    model.to(dtype).save_pretrained(folder)
    write_byte_tokenizer(folder)
    return folder


def write_drafter(
    width=128,
    recurrent=True,
    prefix="lm_head",
    projection="input_proj",
    pickled=False,
    vocab=VOCAB,
    hidden=256,
):
    shapes = {f"{prefix}.0.linear": (width, width), f"{prefix}.1": (vocab, width)}
    shapes |= {projection: (width, 2 * hidden)} if width != 2 * hidden else {}
    shapes |= {"rnn_u": (hidden, hidden), "rnn_w": (hidden, hidden)} if recurrent else {}
    generator = torch.Generator().manual_seed(0)
    tensors = {
        f"{name}.weight": torch.randn(shape, generator=generator) / 16
        for name, shape in shapes.items()
    }
    tensors |= {
        f"{n}.bias": torch.randn(s[0], generator=generator)
        for n, s in shapes.items()
        if n not in ("rnn_w", f"{prefix}.1")
    }
    Path("drafter").mkdir()
    config = {
        "hidden_size": hidden,
        "exit_dim": width,
        "num_draft_layers": 1,
        "rnn": recurrent,
        "vocab_size": vocab,
    }
    Path("drafter/config.json").write_text(json.dumps(config))
    torch.save(tensors, "drafter/model.pt") if pickled else save_file(
        tensors, "drafter/model.safetensors"
    )
    return tensors


def write_adapter(base, vocab=None, **options):
    """PEFT's model, with random values in all that it trains, saved as ./adapter.

    `base` is a folder or a model.
    """
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = pretrained(base) if isinstance(base, Path) else base
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    model = get_peft_model(
        model, LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": ["q_proj"]} | options)
    )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained("adapter")
    return model.eval().requires_grad_(False)


def write_ids(path, ids=IDS):
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist()))
    return path


def pretrained(folder):
    """Not mapped, or Windows would keep its files from being changed."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, disable_mmap=True
    )
    return model.requires_grad_(False)


def engine(folder):
    return Simulator(RankFiles(Source.at(Path(folder))))


def opened(folder):
    return open_checkpoint(Source.at(Path(folder)))


def relative(values, expected):
    return float((values - expected).norm() / expected.norm())


def divergence(logits, expected):
    p, q = expected.log_softmax(-1), logits.log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


class Result(NamedTuple):
    code: int
    out: str
    err: str


def command(*words):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        code = dispatch([str(word) for word in words])
    return Result(code, out.getvalue(), err.getvalue())


def succeeds(*words):
    result = command(*words)
    assert result.code == 0, result.out + result.err
    return result.out


def run(*words, output="out"):
    succeeds("run", *words, f"output={output}")
    return Path(output)


def planned(model, *words):
    return make_plan(compose(parse(["recipe=dbrx_int8kv", f"model.path={model}", *words])).job)


def drawn(model, *words, key="data"):
    """The samples that a job would calibrate on or, with the key `evaluate`, score on."""
    return next(
        work for work in planned(model, *words).work if work.label == f"read {key}"
    ).result()


def refusal(*words):
    """The message of a run that must fail cleanly and leave no output."""
    result = command("run", "output=refused", *words)
    assert result.code == 1, result.out
    assert "HYDRA_FULL_ERROR" not in result.err, result.err
    assert not Path("refused").exists()
    return result.err.partition("Error: ")[2]


def process(*words, launcher=(), **options):
    arguments = [sys.executable, *launcher, "-m", "quantkiln", *map(str, words)]
    return subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8", **options
    )


def child_processes():
    """They start from a server which has the heavy imports behind it, where the system can fork."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "support",
            "quantkiln.verbs.run",
            "stages.passes.driver",
            "stages.passes.solver_steps",
            "transformers.models.llama.modeling_llama",
        ]
    )
    return context


def forked(function, *arguments):
    context = child_processes()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep
        )  # the server ignores sys.path
        child = context.Process(
            target=_as_in_the_parent, args=(dict(os.environ), function, arguments)
        )
        child.start()
    return child


def _as_in_the_parent(variables, function, arguments):
    os.environ.update(variables)
    function(*arguments)


def forked_run(*words, **variables):
    """Its standard error goes to ../PID.err."""
    return forked(_run_and_exit, words, variables)


def _run_and_exit(words, variables):
    os.environ.update(variables)
    result = command("run", *words)
    Path(f"../{os.getpid()}.err").write_text(result.err)
    sys.exit(result.code)


def ended(child):
    child.join(120)
    return Result(child.exitcode, "", Path(f"../{child.pid}.err").read_text())


def ends_soon(pid):
    """The signal may still be on its way."""
    with suppress(psutil.NoSuchProcess):
        deadline, child = time.monotonic() + 30, psutil.Process(pid)
        while child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    return True


def environment(folder, *requirements):
    """The programs of a new virtual environment."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    programs = folder.absolute() / "bin"
    subprocess.run(
        [programs / "pip", "install", "--quiet", "-c", ROOT / "constraints.txt", *requirements],
        check=True,
    )
    return programs


def read_json(path):
    return json.loads(Path(path).read_text())


def manifest(folder):
    return read_json(Path(folder) / "quantkiln.json")


def misses(output):
    """All but what the float model computes for the score, which no later stage and no calibration
    text changes.
    """
    return manifest(output)["reused"].keys() <= {"references"}


def provenance(folder):
    return manifest(folder)["checkpoints"]["."]["provenance"]


def answers(folder):
    return {
        name: each["answer"]
        for name, each in manifest(folder)["checkpoints"]["."]["engines"].items()
    }


def digests(folder):
    return {name: file["digest"] for name, file in manifest(folder)["files"].items()}


def copied(folder, name="model"):
    return Path(shutil.copytree(folder, name))


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(read_json(path) | changes))


def tensors_of(path):
    """Copies, as Windows does not let a file be replaced while it is mapped."""
    return {name: tensor.clone() for name, tensor in load_file(path).items()}


def edit_tensors(path, change):
    tensors = tensors_of(path)
    change(tensors)
    os.remove(path)
    save_file(tensors, path, {"format": "pt"})


def commit():
    if os.name == "nt" and not shutil.which("git"):
        pytest.skip("Wine's Windows has no git")
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "edit"],
    ):
        subprocess.run(["git", *words], check=True, capture_output=True)
