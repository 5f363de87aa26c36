"""GGUF files in a current llama.cpp, through llama-cpp-python."""

import pytest
from config_keys import FAMILIES, TOKENS, changed_model, changes_of, written
from gguf_models import (
    KIMI_ROPE,
    LONG_ROPE,
    MODELS,
    OWN_FAMILY,
    TOWERS,
    gguf_model,
    own_family_model,
    vision_model,
    with_drafter,
)
from real_engines import asking
from support import answers, pretrained, run

pytestmark = pytest.mark.engine
FLOAT = "recipe=convert", "export=gguf"


@pytest.fixture(scope="module")
def logits():
    with asking("llama_cpp_python", "llama_cpp_logits.py") as ask:
        yield ask


def gap(logits, output, expected, **options):
    """The largest, in units of the spread of the logits."""
    found = logits(output / "model.gguf", TOKENS, **options).log_softmax(-1)
    return float((found - expected.log_softmax(-1)).abs().max() / expected.std(-1).mean())


@pytest.mark.parametrize("name", [*MODELS, "qwen3_5_moe, drafter", "glm4_moe, drafter"])
def test_a_float_file_gives_transformers_log_probabilities(logits, name):
    model = gguf_model(name.removesuffix(", drafter"))
    expected = pretrained(model)(TOKENS).logits[0]
    output = run(*FLOAT, f"model.path={with_drafter(model) if 'drafter' in name else model}")
    assert gap(logits, output, expected) < 0.01


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_moe"])
def test_a_model_with_pruned_experts_and_a_drafter_does_too(logits, data, docs_files, name):
    sizes = (
        {"num_nextn_predict_layers": 1, "topk_group": 1}
        if name == "deepseek_v3"
        else {"num_experts": 8}
    )
    job = (
        "recipe=reaped.yaml",
        "quant=none",
        f"model.path={with_drafter(gguf_model(name, **sizes))}",
        *data,
    )
    expected = pretrained(run(*job, "evaluate.enabled=false", "export=hf", output="folder"))(
        TOKENS
    ).logits[0]
    assert gap(logits, run(*job, "evaluate.enabled=false"), expected) < 0.01


def test_the_docs_family_does_too(logits, docs_files):
    model = own_family_model()
    output = run(*FLOAT, f"model.path={model}", OWN_FAMILY)
    assert gap(logits, output, pretrained(model)(TOKENS).logits[0]) < 0.01


def test_an_indexer_chooses_the_tokens_that_it_does_in_transformers(logits):
    model = gguf_model("glm_moe_dsa", index_topk=8, indexer_types=["full", "shared"])
    assert (
        gap(logits, run(*FLOAT, f"model.path={model}"), pretrained(model)(TOKENS).logits[0]) < 0.01
    )


@pytest.mark.parametrize("name", TOWERS)
def test_a_vision_models_language_model_does_too(logits, name):
    expected = vision_model(name)(TOKENS).logits[0]
    assert gap(logits, run(*FLOAT, "model.path=model"), expected) < 0.01


@pytest.mark.parametrize(
    ("name", "changes", "exact", "usual"),
    [
        ("deepseek_v3", {"rope_parameters": KIMI_ROPE}, {"yarn_beta_fast": 1.0}, {}),
        (
            "phi3",
            {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 256},
            {},
            {"n_ctx": 512},
        ),
    ],
    ids=["yarn", "longrope"],
)
def test_the_flags_that_a_run_prints_make_it_exact(logits, name, changes, exact, usual):
    expected = pretrained(gguf_model(name, **changes))(TOKENS).logits[0]
    output = run(*FLOAT, "model.path=model")
    assert gap(logits, output, expected, **exact) < 0.01 < gap(logits, output, expected, **usual)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "llama3")) for n in FAMILIES]
)
def test_every_key_is_obeyed_or_refused(logits, name):
    wrong = {}
    for key in changes_of(name):
        if (expected := changed_model(name, key)) is not None and (output := written(*FLOAT)):
            is_said = (
                answers(output)["llama_cpp"] == "departs"
                or "--yarn" in (output / "quantkiln.json").read_text()
            )
            try:
                assert is_said or gap(logits, output, expected) < 0.02
            except AssertionError as error:
                wrong[key] = str(error)[:100]
    assert not wrong
