import pytest
import torch
from safetensors.torch import load_file
from support import VOCAB, command, digests, edit_json, read_json, relative, run, write_drafter
from torch.nn.functional import silu


def logits(ranks, names):
    """Every layer is column-parallel, and gathers its output."""

    def layer(name, x):
        return torch.cat(
            [x @ rank[f"{name}.weight"].T + rank.get(f"{name}.bias", 0) for rank in ranks], -1
        )

    projection, block, head, u, w = names
    hidden, embedding, state = torch.randn(3, 4, 256, generator=torch.Generator().manual_seed(1))
    state = (
        layer(w, embedding) + layer(u, state) if f"{u}.weight" in ranks[0] else state + embedding
    )
    x = torch.cat([hidden, state], -1)
    x = layer(projection, x) if f"{projection}.weight" in ranks[0] else x
    return layer(head, x + silu(layer(block, x)))


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"width": 512, "recurrent": False, "prefix": "0"},
        {"prefix": "lm_heads", "projection": "input_projs", "pickled": True},
    ],
)
def test_the_sharded_drafter_computes_what_the_whole_one_does(tiny, form):
    source, prefix = write_drafter(**form), form.get("prefix", "lm_head")
    job = (
        "recipe=redrafter",
        f"model.path={tiny('qwen2')}",
        "drafter.path=drafter",
        "dtype=float32",
        "drafter.num_beams=3",
    )
    out = run(*job, "parallel.tp=4")
    names = [
        f"drafter.{name}" for name in ("input_proj", "layers.0.linear", "lm_head", "rnn_u", "rnn_w")
    ]
    sharded = logits([load_file(out / f"rank{rank}.safetensors") for rank in range(4)], names)
    whole = logits(
        [source],
        [
            form.get("projection", "input_proj"),
            f"{prefix}.0.linear",
            f"{prefix}.1",
            "rnn_u",
            "rnn_w",
        ],
    )
    assert sharded.shape[1] == 260 and relative(sharded[:, :VOCAB], whole) < 1e-5
    config = read_json(out / "config.json")
    assert (config["architecture"], config["redrafter_num_beams"]) == ("ReDrafterForQWenLM", 3)
    resharded = run("recipe=reshard", f"model.path={out}", "parallel.tp=2", output="resharded")
    assert digests(resharded) == digests(run(*job, "parallel.tp=2", output="direct"))


@pytest.mark.parametrize("algorithm", ["W4A16", "W4A8_QSERVE_PER_CHANNEL"])
def test_a_finished_base_stays_byte_for_byte_and_the_drafter_float(tiny, algorithm):
    write_drafter()
    options = "quant=w4a16", "export.gpu_arch=sm80", "parallel.tp=2", "parallel.embedding=vocab"
    base = run("recipe=trtllm_shard_first", f"model.path={tiny()}", *options, output="base")
    for name in ("quantkiln.json", "source_config.json"):  # as another tool would have left it
        (base / name).unlink()
    edit_json(base / "config.json", quantization={"quant_algo": algorithm}, theirs="kept")
    out = run("recipe=redrafter", f"model.path={base}", "drafter.path=drafter")
    for file in ("rank0.safetensors", "rank1.safetensors"):
        written = load_file(out / file)
        assert all(
            torch.equal(written[name], tensor) for name, tensor in load_file(base / file).items()
        )
        assert written["drafter.rnn_u.weight"].dtype == torch.bfloat16
    config = read_json(out / "config.json")
    assert config["theirs"] == "kept" and {"drafter*", "*lm_head"} < set(
        config["quantization"]["exclude_modules"]
    )


@pytest.mark.parametrize(
    ("form", "family", "key", "message"),
    [
        ({"hidden": 128}, "llama", "seed=0", "hidden size is 128"),
        ({"vocab": 300}, "llama", "seed=0", "vocabulary is 300"),
        ({}, "gpt2", "seed=0", "no ReDrafter for a GPT2LMHeadModel"),
        ({}, "llama", "parallel.pp=2", "parallel.pp=1"),
        ({"width": 6}, "llama", "parallel.tp=4", "allows tp 1 or 2"),
    ],
)
def test_mismatches_are_refused_while_planning(tiny, form, family, key, message):
    write_drafter(**form)
    assert (
        message
        in command(
            "plan", "recipe=redrafter", f"model.path={tiny(family)}", "drafter.path=drafter", key
        ).err
    )


def test_a_new_dtype_reaches_the_drafter(tiny):
    write_drafter()
    out = run("recipe=redrafter", f"model.path={tiny()}", "drafter.path=drafter")
    halved = run("recipe=reshard", f"model.path={out}", "dtype=float16", output="halved")
    assert {tensor.dtype for tensor in load_file(halved / "rank0.safetensors").values()} == {
        torch.float16
    }
