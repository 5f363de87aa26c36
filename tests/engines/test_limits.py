"""What planning predicts of each engine."""

import re

import pytest
from engine_cases import ALONE, ENGINES, FAMILIES, ON_EVERY_FAMILY, keys_for
from support import ROOT, command, copied, edit_json, manifest, run, succeeds
from tiny_models import tiny_config

import quantkiln
from quantkiln.api import plan_job
from quantkiln.compose.job import compose
from quantkiln.compose.overrides import parse

ROUNDED = "recipe=gptq", "quant.effort=round"


@pytest.mark.parametrize(
    ("family", "words", "message"),
    [
        (
            "llama",
            "engine=vllm quant.symmetric=false",
            "zero points in GPTQ files. Use export=compressed_tensors or export=awq",
        ),
        ("llama", "engine=vllm quant.effort=full quant.desc_act=true", "Use quant.desc_act=false"),
        (
            "llama",
            "engine=sglang quant.group_size=64 parallel.tp=2",
            "a multiple of 128 inputs and 64 outputs. Use export=",
        ),
        ("mixtral", "engine=sglang quant.exclude=[*experts*]", "float experts in GPTQ files"),
        (
            "llama",
            "engine=transformers",
            "further packages (gptqmodel and optimum). Use export=compressed_tensors.",
        ),
        ("gpt2", "engine=transformers export=compressed_tensors", "transformers misreads"),
        (
            "mixtral",
            "engine=transformers export=compressed_tensors "
            "quant.rules=[{match:*experts*,symmetric:false}]",
            "refuses experts with zero points",
        ),
        (
            "mixtral",
            "engine=transformers export=compressed_tensors "
            "quant.rules=[{match:*.1.block*experts*,bits:8}]",
            "misreads experts whose layers differ",
        ),
        (
            "mixtral",
            "engine=vllm export=compressed_tensors quant.bits=3 quant.group_size=-1",
            "for each channel",
        ),
        (
            "mixtral",
            "engine=vllm export=compressed_tensors quant.embedding=4",
            "a packed embedding in this family",
        ),
        ("llama", "engine=trtllm", "TensorRT-LLM refuses export=gptq"),
        ("llama", "engine=llama_cpp", "llama.cpp refuses export=gptq"),
        ("llama", "engine=vllm export=trtllm export.gpu_arch=sm80", "vLLM refuses export=trtllm"),
        ("llama", "engine=tgi", "engine must be vllm"),
    ],
)
def test_a_named_engine_refuses_while_planning(tiny, family, words, message):
    assert message in command("plan", *ROUNDED, f"model.path={tiny(family)}", *words.split()).err


def test_the_summary_says_who_takes_it_and_how_to_serve_it(tiny):
    summary = succeeds("run", *ROUNDED, f"model.path={tiny()}", "output=out")
    assert (
        "Loads in: vLLM and SGLang" in summary
        and "Next: vllm serve out --tensor-parallel-size 1" in summary
    )
    assert (
        "further packages" in summary
        and "export=compressed_tensors" in summary
        and "Warning" not in summary
    )
    chosen = run(*ROUNDED, f"model.path={tiny()}", "engine=sglang", output="chosen")
    assert manifest(chosen)["commands"] == [
        "python -m sglang.launch_server --model-path chosen --tp 1"
    ]


def test_an_output_that_no_engine_takes_is_warned_of_and_gets_no_command(tiny):
    written = manifest(run(*ROUNDED, f"model.path={tiny()}", "quant.bits=3"))
    assert (
        "vLLM refuses GPTQ files of 2 or 3 bits" in written["warnings"][0]
        and not written["commands"]
    )


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_fp8_experts_with_one_dynamic_scale_go_into_the_fp8_format(tiny, engine):
    job = (
        "plan",
        "recipe=fp8",
        "quant.weights=tensor",
        f"model.path={tiny('mixtral')}",
        f"engine={engine}",
    )
    assert "Use export=fp8" in command(*job).err
    assert "Loads in" in succeeds(*job, "export=fp8")


def planned(family, keys, **settings):
    config = tiny_config(family, **settings)
    config.dtype = "bfloat16"
    config.save_pretrained("model")
    recipe = [] if "recipe=" in keys else ["recipe=base"]
    return plan_job(compose(parse([*recipe, "model.path=model", *keys.split()])).job)


def test_what_nobody_has_tried_is_not_known(tiny):
    verdicts = planned("xglm", "recipe=fp8").checkpoints["."]["engines"]
    assert [verdicts[name]["answer"] for name in ("vllm", "transformers")] == ["not known", "loads"]
    named = planned("xglm", "recipe=fp8 engine=vllm")
    assert named.warnings[0] == "No engine is known to load this. vLLM may not load a xglm."
    summary = succeeds(
        "plan", *ROUNDED, f"model.path={tiny()}", "quant.group_size=16", "export=compressed_tensors"
    )
    assert "Loads in: transformers\n" in summary and "Not known to load in: vLLM\n" in summary


@pytest.mark.parametrize("family", ["gpt_oss", "granitemoe", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize("recipe", ["fp8", "gptq", "w8a8", "fit budget.bits=15"])
@pytest.mark.quick("fp8-gpt_oss", "gptq-gpt_oss", "w8a8-granitemoe", "fit budget.bits=15-qwen3_moe")
def test_a_default_job_loads_and_is_not_warned_of_as_misread(family, recipe):
    if (family, recipe) == ("gpt_oss", "gptq"):
        with pytest.raises(quantkiln.UserError, match="export=compressed_tensors would hold it"):
            planned(family, "recipe=gptq")
        return
    plan = planned(family, f"recipe={recipe}")
    assert plan.checkpoints["."]["engines"]["vllm"]["answer"] == "loads"
    assert "misread" not in str(plan.warnings)
    assert ("stay float: no engine" in str(plan.warnings)) == (
        family == "gpt_oss" and "fit" not in recipe
    )


def test_configs_name_what_loaders_would_take_for_quantized(shrunk):
    def is_ignored(name, plan):
        return any(
            re.match(each[3:], name)
            for each in plan.config["quantization_config"]["ignore"]
            if ":" in each
        )

    packed = planned(
        "gemma4_text", "recipe=gptq export=compressed_tensors quant.embedding=4 quant.head=true"
    )
    assert is_ignored("model.embed_tokens_per_layer", packed) and not is_ignored(
        "model.embed_tokens", packed
    )
    sees = planned("mistral3", "recipe=fp8 quant=fp8_static export=fp8")
    assert "vision_tower" in sees.config["quantization_config"]["ignored_layers"]
    drafting, floats = (
        copied(shrunk("glm4_moe"), "drafting"),
        {"quant.exclude": ["model.layers.3.*"]},
    )
    edit_json(drafting / "config.json", num_hidden_layers=3, num_nextn_predict_layers=1)
    assert is_ignored(
        "model.decoder.self_attn.o_proj", quantkiln.plan("fp8", {"model.path": drafting} | floats)
    )
    assert not is_ignored(
        "model.decoder.self_attn.o_proj", quantkiln.plan("fp8", {"model.path": drafting})
    )


def seen():
    """The cells of the table in docs/engine-tables.md, by family and keys."""
    table = (
        (ROOT / "docs/engine-tables.md")
        .read_text()
        .partition("<!-- make engines -->")[2]
        .partition("<!-- end -->")[0]
    )
    rows, found, family = {}, {}, None
    for name, rest in re.findall(r"^\| (.+?) \| (.+) \|$", table, re.MULTILINE):
        family = name.removesuffix(", with") if name.endswith(", with") else family
        rows[name] = found[family, name.strip("`")] = rest.split(" | ")
    found = {(family, keys): found[family, keys] for family in ALONE for keys in ALONE[family]}
    for family in FAMILIES:
        cells = zip(ON_EVERY_FAMILY, rows[family], strict=True)
        found |= {(family, keys_for(family, column)): cell.split(" / ") for column, cell in cells}
    return found


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.quick("mixtral", "gpt_oss", "llama4_text")
def test_answers_are_what_the_engines_were_seen_to_do(family):
    for keys, cells in ((keys, cells) for (own, keys), cells in seen().items() if own == family):
        try:
            verdicts = planned(family, keys, **FAMILIES[family][1]).checkpoints["."]["engines"]
        except quantkiln.UserError as error:
            assert "vLLM misreads" in str(error) and cells[0] == "does not load", keys
            continue
        for engine, cell in zip(ENGINES, cells, strict=True):
            assert cell.removesuffix("¹") in (verdicts[engine]["answer"], "not known"), (
                keys,
                engine,
                verdicts,
            )
