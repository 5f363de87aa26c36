import json
import os
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import edit_json, edit_tensors, manifest, read_json, refusal, run, succeeds

NAME = "transformer.layers.{}.attention.kv_cache_scaling_factor"
MODELOPT = {
    "decoder": "llama",
    "dtype": "float16",
    "num_hidden_layers": 2,
    "mapping": {"tp_size": 2, "pp_size": 1},
}
EXPECTED = {"0": {"0": 0.5, "1": 1.5}, "1": {"0": 0.75, "1": 1.75}}
JOB = "recipe=extract_kv_scales", "model.path=rank7"


def scales(rank, name=NAME):
    return {name.format(layer): torch.tensor([0.5 + layer + rank / 4]) for layer in range(2)} | {
        "weight": torch.ones(4)
    }


@pytest.fixture
def export():
    Path("rank7").mkdir()
    Path("rank7/config.json").write_text(json.dumps(MODELOPT))
    for rank in range(2):
        save_file(scales(rank), f"rank7/rank{rank}.safetensors")
    return Path("rank7")


def factors(out, name="kv_cache_scales.json"):
    return read_json(out / name)["kv_cache"]["scaling_factor"]


def test_every_file_type_and_generation_gives_the_same_json(export):
    expected = (run(*JOB) / "kv_cache_scales.json").read_bytes()
    assert json.loads(expected) == {
        "model_type": "llama",
        "kv_cache": {"dtype": "float8_e4m3fn", "scaling_factor": EXPECTED},
    }
    (export / "config.json").unlink()
    ammo = {"tensor_parallel": 2, "dtype": "float16", "layers": [{"decoder_type": "llama"}] * 2}
    (export / "llama_tp2.json").write_text(json.dumps(ammo))
    for rank in range(2):
        (export / f"rank{rank}.safetensors").unlink()
        torch.save(scales(rank), export / f"rank{rank}.pt")
        arrays = scales(rank, "_np:layers:{}:attention:kv_cache_scaling_factor")
        numpy.savez(
            export / f"llama_tp2_rank{rank}.npz",
            **{name: each.numpy() for name, each in arrays.items()},
        )
    for name in ("training_args.bin", "optimizer.pt", "scheduler.pt"):
        (export / name).write_text("never opened")
    for kind in ("auto", "npz"):
        assert (
            run(*JOB, f"scales.load_format={kind}", output=kind) / "kv_cache_scales.json"
        ).read_bytes() == expected


def test_a_lone_file_is_rank_0_and_keys_supply_the_metadata():
    Path("rank7").mkdir()
    save_file(scales(0), "rank7/model.safetensors")
    assert "scales.model_type" in refusal(*JOB)
    assert factors(run(*JOB, "scales.model_type=qwen2", "scales.name=kv.json"), "kv.json") == {
        "0": EXPECTED["0"]
    }


def test_our_own_int8_rank_files_with_pipeline_stages(tiny, data):
    ranks = run(
        "recipe=dbrx_int8kv",
        f"model.path={tiny()}",
        *data,
        "parallel.tp=2",
        "parallel.pp=2",
        "kv.per_rank=true",
        output="rank7",
    )
    out = run(*JOB)
    assert factors(out)["1"]["2"] == pytest.approx(
        load_file(ranks / "rank3.safetensors")[NAME.format(0)].item() * 127 / 448
    )
    assert len(factors(out)["0"]) == 3 and "127/448" in manifest(out)["warnings"][0]


def test_in_place_adds_one_file_and_replaces_nothing_unasked(export):
    run(*JOB, "scales.in_place=true")
    assert factors(export) == EXPECTED
    (export / "kv_cache_scales.json").write_text('{"kv_cache": "mine"}')
    assert "overwrite=true" in refusal(*JOB, "scales.in_place=true")
    succeeds("replay", "out")
    assert "mine" in (export / "kv_cache_scales.json").read_text()
    run(*JOB, "scales.in_place=true", "overwrite=true")
    assert factors(export) == EXPECTED


def edited(change):
    return lambda export: edit_tensors(export / "rank1.safetensors", change)


def set_to(value):
    return edited(lambda tensors: tensors.update({NAME.format(1): torch.tensor(value)}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            edited(lambda t: [t.pop(NAME.format(n)) for n in range(2)]),
            "rank1.safetensors has no KV-cache scales",
        ),
        (edited(lambda t: t.pop(NAME.format(0))), "rank1.safetensors has no KV scale for layer 0"),
        (edited(lambda t: t.pop(NAME.format(1))), "rank1.safetensors has no KV scale for layer 1"),
        (
            edited(lambda t: t.update({"x." + NAME.format(1): torch.ones(1)})),
            "rank1.safetensors has two KV scales for layer 1",
        ),
        (lambda e: (e / "rank0.safetensors").unlink(), "rank1.safetensors, but no file for rank 0"),
        (
            lambda e: (e / "rank1.safetensors").unlink(),
            "need 2 ranks, but the files up to rank7/rank0.safetensors are 1",
        ),
        (
            lambda e: save_file(scales(1), e / "old_rank1.safetensors"),
            "rank1.safetensors are the same rank",
        ),
        (
            lambda e: save_file(scales(1), e / "other.safetensors"),
            "other.safetensors does not say its rank",
        ),
        *[
            (set_to(bad), "rank1.safetensors is not one positive finite")
            for bad in ([0.0], [-1.0], [float("nan")], [float("inf")], [1.0, 2.0])
        ],
        (
            lambda e: (e / "b.json").write_text('{"tensor_parallel": 4}'),
            "b.json gives the TP size as 4, and rank7/config.json as 2",
        ),
        (
            lambda e: (e / "b.json").write_text('{"dtype": "bfloat16"}'),
            "b.json gives the dtype as bfloat16",
        ),
        (
            lambda e: edit_json(e / "config.json", num_hidden_layers=1),
            "rank0.safetensors has KV scales for 2 layers",
        ),
        (
            lambda e: edit_json(e / "config.json", mapping={"tp_size": 2, "world_size": 4}),
            "config.json gives the world size as 4",
        ),
    ],
)
def test_errors_name_the_file(export, damage, message):
    damage(export)
    assert message in refusal(*JOB).replace(os.sep, "/")


@pytest.mark.parametrize("key", ["scales.tp=4", "scales.model_type=qwen2"])
def test_keys_check_the_metadata(export, key):
    assert "config.json gives the" in refusal(*JOB, key)


@pytest.mark.parametrize(
    ("family", "kind", "warning"),
    [("mistral", "llama", "with scales of 1"), ("gpt2", "null", "and not for gpt2")],
)
def test_a_file_that_the_engine_would_not_use_gets_a_warning(tiny, data, family, kind, warning):
    assert warning in succeeds(
        "run", "recipe=kv_scales", f"model.path={tiny(family)}", *data, f"scales.model_type={kind}"
    )
