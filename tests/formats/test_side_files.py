"""llama.cpp's importance matrices and lists of types. tests/engines/test_llama_cpp.py gives ours to
the real tools.
"""

import struct
from collections import defaultdict
from pathlib import Path

import gguf
import numpy
import pytest
import torch
from huggingface_hub import ModelCard
from support import (
    IDS,
    copied,
    digests,
    edit_tensors,
    manifest,
    opened,
    pretrained,
    refusal,
    run,
    succeeds,
)

SMALL = {"num_hidden_layers": 1, "intermediate_size": 256}
ROUNDED = "recipe=gguf", "quant.effort=round"


def tensors_of(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def types_in(file):
    return {name: tensor.tensor_type.name for name, tensor in tensors_of(file).items()}


def write_gguf(path, tensors, architecture="llama"):
    writer = gguf.GGUFWriter(path, architecture)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_dat(path, tensors):
    entries = [
        struct.pack("<i", len(name))
        + name.encode()
        + struct.pack("<ii", 3, values.size)
        + values.tobytes()
        for name, values in tensors.items()
    ]
    path.write_bytes(struct.pack("<i", len(entries)) + b"".join(entries) + struct.pack("<ii", 3, 0))
    return path


@pytest.mark.parametrize("effort", ["quant.effort=fast", "quant.effort=full quant.rotate=values"])
@pytest.mark.quick("quant.effort=fast")
def test_an_imatrix_has_the_squares_of_the_inputs_that_transformers_gives_the_float_model(
    tiny, data, effort
):
    folder = tiny("mixtral", **SMALL)
    job = (
        "recipe=gguf",
        "export.imatrix=true",
        *effort.split(),
        f"model.path={folder}",
        "evaluate.enabled=false",
    )
    found = {
        name: torch.tensor(each.data)
        for name, each in tensors_of(run(*job, *data) / "imatrix.gguf").items()
    }
    model, seen = pretrained(folder), defaultdict(list)
    layer = model.model.layers[0]
    watched = {"blk.0.attn_k": layer.self_attn.k_proj, "blk.0.attn_output": layer.self_attn.o_proj}
    for name, module in (watched | {"output": model.lm_head, "experts": layer.mlp.experts}).items():
        module.register_forward_pre_hook(lambda _, inputs, name=name: seen[name].extend(inputs))
    model(IDS)
    for name in (*watched, "output"):
        assert torch.allclose(
            found[f"{name}.weight.in_sum2"][0], seen[name][0].square().sum((0, 1)), rtol=0.03
        )
        assert found[f"{name}.weight.counts"].item() == IDS.numel()
    tokens, chosen, _ = seen["experts"]
    for expert in range(4):
        routed = tokens[(chosen == expert).any(1)]
        gate, up = (routed @ layer.mlp.experts.gate_up_proj[expert].T).chunk(2, 1)
        for name, inputs in {"up": routed, "down": torch.nn.functional.silu(gate) * up}.items():
            sums, counts = (
                found[f"blk.0.ffn_{name}_exps.weight.{key}"][expert]
                for key in ("in_sum2", "counts")
            )
            assert (sums - inputs.square().sum(0)).norm() < 0.05 * sums.norm()
            assert counts.item() == pytest.approx(
                len(routed), abs=3
            )  # bfloat16 may turn a router's tie


def test_rounding_by_an_imatrix_runs_no_model_and_beats_rounding_without(tiny, data, monkeypatch):
    def with_few_large_inputs(tensors):
        for name in filter(lambda name: name.endswith("norm.weight"), tensors):
            tensors[name][torch.arange(256) % 16 > 0] /= 16

    folder = copied(tiny(**SMALL))
    edit_tensors(folder / "model.safetensors", with_few_large_inputs)
    job = (
        "recipe=gguf",
        "quant.type=Q4_0",
        "quant.rules=[{match:output,type:Q4_0}]",
        f"model.path={folder}",
    )
    plain = run(*job, "quant.effort=round", "export.imatrix=true", *data, output="plain")
    sums = {
        name: each.data
        for name, each in tensors_of(plain / "imatrix.gguf").items()
        if name.endswith("sum2")
    }
    older = write_dat(
        Path("imatrix.dat"), {name.removesuffix(".in_sum2"): each for name, each in sums.items()}
    )
    monkeypatch.setattr("stages.runtime.runner.Runner.__init__", None)
    weighted = run(*job, f"quant.imatrix={plain}/imatrix.gguf")
    assert digests(weighted) == digests(run(*job, f"quant.imatrix={older}", output="older"))

    def error(output):
        """Of the head, whose inputs transformers gives."""
        model = pretrained(folder)
        change = opened(output)["lm_head.weight"].read() - model.lm_head.weight
        return (model.model(IDS).last_hidden_state @ change.T).norm()

    assert error(weighted) < 0.7 * error(plain)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (
            {"blk.0.attn_q.weight.in_sum2": [1.0] * 128},
            "has 128 values for blk.0.attn_q.weight, not 256",
        ),
        (
            {"blk.0.attn_q.weight.in_sum2": [1.0] * 256, "blk.7.attn_q.weight.in_sum2": [1.0]},
            "this model lacks",
        ),
        ({"blk.0.attn_q.weight.in_sum2": [float("nan")] * 256}, "It is damaged"),
        ({"other.in_sum2": [1.0]}, "none of this model's tensors"),
        ({"blk.0.attn_q.weight": [1.0]}, "is no importance matrix"),
    ],
)
def test_an_imatrix_that_does_not_fit_is_refused(tiny, tensors, message):
    file = write_gguf(
        "imatrix.gguf", {name: numpy.float32(values) for name, values in tensors.items()}
    )
    assert message in refusal("recipe=gguf", f"model.path={tiny(**SMALL)}", f"quant.imatrix={file}")


def test_an_imatrix_with_gaps_warns_and_one_beside_the_solver_is_refused(tiny):
    file = write_gguf(
        "imatrix.gguf", {"blk.0.attn_q.weight.in_sum2": numpy.zeros(256, numpy.float32)}
    )
    job = "recipe=gguf", "quant.type=IQ3_S", f"model.path={tiny(**SMALL)}", f"quant.imatrix={file}"
    output = run(*job)
    assert "quant.imatrix lacks blk.0." in str(manifest(output)["warnings"])
    assert opened(output)["model.layers.0.self_attn.q_proj.weight"].read().all()
    assert "in place of the solver" in refusal(*job, "quant.effort=best")
    assert "export.imatrix=false" in refusal(*job, "export.imatrix=true")


def test_like_gives_the_types_of_a_file_and_names_it_without_its_folder(tiny):
    model = f"model.path={tiny(**SMALL)}"
    rules = (
        "quant.rules=[{match:'*attn_q',type:IQ3_S},{match:token_embd,type:Q5_1}]",
        "quant.exclude=[*ffn_up]",
    )
    theirs = (
        run(*ROUNDED, model, "quant.type=Q3_K_M", "dtype=float16", *rules, output="private/theirs")
        / "model.gguf"
    )
    ours = run(*ROUNDED, model, f"quant.like={theirs}")
    assert (
        types_in(ours / "model.gguf") == types_in(theirs)
        and types_in(theirs)["blk.0.ffn_up.weight"] == "F16"
    )
    succeeds("package", ours, "repo", "--name", "a")
    assert (
        Path("repo/a-Q3_K_M.gguf").exists()
        and "as in model.gguf" in ModelCard.load("repo/README.md").text
    )
    assert not any(b"private" in path.read_bytes() for path in Path("repo").iterdir())
    assert "Name a file of this model" in refusal(
        *ROUNDED, f"model.path={tiny()}", f"quant.like={theirs}"
    )


@pytest.mark.parametrize(
    "text",
    [
        "blk\\.0\\.attn_(q|k)=q5_0\nattn=q8_0 ffn_down=f32\n",
        "\ufeff# Mine\r\n\r\nBLK\\.0\\.ATTN_(Q|K) = Q5_0\r\nattn=Q8_0\tffn_down=F32",
    ],
)
def test_like_takes_a_list_in_which_the_first_pattern_wins(tiny, text):
    Path("types.txt").write_text(text)
    job = *ROUNDED, f"model.path={tiny(**SMALL)}", "quant.type=Q4_0", "quant.like=types.txt"
    types = types_in(run(*job, "quant.rules=[{match:'*attn_k',type:Q4_1}]") / "model.gguf")
    roles = "attn_q", "attn_k", "attn_v", "ffn_down", "ffn_up"
    assert [types[f"blk.0.{role}.weight"] for role in roles] == [
        "Q5_0",
        "Q4_1",
        "Q8_0",
        "F32",
        "Q4_0",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("attn_q=iq1_s", "IQ1_S, which quantkiln does not write"),
        ("attn_q q4_0", "'attn_q' is not PATTERN=TYPE"),
        ("attn_(q=q4_0", "Cannot read quant.like"),
        ("(.*)*x=q4_0", "repeats a group"),
        ("nothing=q4_0", "No pattern"),
    ],
)
def test_a_bad_list_is_refused(tiny, text, message):
    Path("types.txt").write_text(text)
    assert message in refusal(*ROUNDED, f"model.path={tiny(**SMALL)}", "quant.like=types.txt")


def test_an_imatrix_is_refused_after_a_stage_that_changes_the_layers_inputs(tiny):
    job = "quant=gguf", "export=gguf", f"model.path={tiny(**SMALL)}"
    assert "leaves it rotated" in refusal("recipe=rotate", *job, "export.imatrix=true")
    assert "leaves it smoothed" in refusal(
        "recipe=smooth", *job, f"quant.imatrix={write_gguf('a.gguf', {})}"
    )


@pytest.mark.further
def test_a_file_of_floats_lends_no_label(tiny):
    model = f"model.path={tiny(**SMALL)}"
    like = f"quant.like={run('recipe=convert', 'export=gguf', model, output='floats')}/model.gguf"
    assert "has only floats" in refusal(*ROUNDED, model, like)
    file = run(*ROUNDED, model, like, "quant.rules=[{match:'blk.*',type:Q8_0}]") / "model.gguf"
    assert (
        gguf.GGUFReader(file).fields["general.file_type"].contents()
        == gguf.LlamaFileType.MOSTLY_Q8_0
    )
