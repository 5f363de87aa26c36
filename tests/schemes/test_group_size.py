"""quant.group_size=auto."""

import json

import pytest
from support import command, digests, manifest, misses, read_json, run, succeeds

PACKED = "recipe=gptq", "export=compressed_tensors"


@pytest.mark.parametrize(
    ("ffn", "words", "group"),
    [
        (384, "", 128),
        (192, "", 64),
        (96, "", 32),
        (96, "quant.exclude=[*down_proj]", 128),
        (96, "quant.rules=[{match:*down_proj,group_size:32}] export=compressed_tensors", 128),
        (104, "", 128),  # which none divides
        (96, "export=trtllm export.gpu_arch=sm80", 128),  # which has no groups of 32
        (384, "parallel.tp=2", 64),
        (384, "parallel.tp=4", 32),
        (384, "export=trtllm export.gpu_arch=sm80", 128),
    ],
)
@pytest.mark.further
def test_it_is_the_largest_that_fits(tiny, ffn, words, group):
    job = "plan", "recipe=gptq", f"model.path={tiny(intermediate_size=ffn)}", *words.split()
    plan = json.loads(succeeds(*job, "--json"))
    given = json.loads(succeeds(*job, f"quant.group_size={group}", "--json"))
    assert [each["checkpoints"]["."]["provenance"].pop("group_size") for each in (plan, given)] == [
        group,
        None,
    ]
    assert plan | {"work_keys": 0, "seconds": 0} == given | {"work_keys": 0, "seconds": 0}


def test_a_refusal_is_of_what_no_group_mends(tiny):
    job = "plan", "recipe=gptq", f"model.path={tiny()}"
    assert "desc_act" in command(*job, "parallel.tp=2", "engine=vllm", "quant.desc_act=true").err
    assert "cannot split" in command(*job, "parallel.tp=8").err


def test_layouts_share_a_solution_and_a_score_only_with_the_same_group(tiny, data, scored):
    job = *PACKED, f"model.path={tiny(num_hidden_layers=1)}", "quant.effort=plain", *data, *scored
    whole, split = run(*job, output="whole"), run(*job, "parallel.tp=2", output="split")
    assert misses(split) and manifest(split)["metrics"]["kl"] != manifest(whole)["metrics"]["kl"]
    assert "Group size: 64" in succeeds("run", *job, "parallel.tp=2", "output=split")
    (described,) = read_json(split / "config.json")["quantization_config"]["config_groups"].values()
    assert described["weights"]["group_size"] == 64
    given = run(*job, "quant.group_size=64", output="given")
    assert digests(given) == digests(split) and manifest(given)["reused"]["solutions"]
