import csv
import io
import json
import operator
import statistics
import sys
from pathlib import Path

import pytest
from support import (
    IDS,
    command,
    commit,
    copied,
    edit_json,
    edit_tensors,
    manifest,
    pretrained,
    run,
    succeeds,
    write_ids,
)


def diff(*words):
    return json.loads(succeeds("diff", *words, "--json"))


def test_a_commit_to_a_parent_or_a_preset_shows_in_the_child(tiny, monkeypatch):
    for folder in ("recipes", "configs/quant"):
        Path(folder).mkdir(parents=True)
    parent = "defaults: [gptq, override /quant: team, _self_]\nquant: {bits: %d}\n"
    Path("configs/quant/team.yaml").write_text("defaults: [gptq, _self_]\n")
    Path("recipes/parent.yaml").write_text(parent % 4)
    Path("recipes/child.yaml").write_text(
        f"defaults: [parent, _self_]\nmodel: {{path: {tiny()}}}\n"
    )
    commit()
    Path("recipes/parent.yaml").write_text(parent % 8)
    commit()
    result = diff("HEAD~1:recipes/child.yaml", "HEAD:recipes/child.yaml")
    assert result["keys"] == {"quant.bits": {"old": 4, "new": 8}}
    assert result["rerun"] == ["quantize", "shard", "export", "evaluate"]
    assert result["tensors"]["model.layers.0.mlp.up_proj.qweight"] == {
        "old": "int32 [32, 384]",
        "new": "int32 [64, 384]",
    }
    assert result["bytes"]["model.safetensors"]["new"] > result["bytes"]["model.safetensors"]["old"]
    assert [
        command("diff", f"{rev}:recipes/child.yaml", "child", "--exit-code").code
        for rev in ("HEAD", "HEAD~1", "x")
    ] == [0, 1, 2]
    Path("configs/quant/team.yaml").write_text("defaults: [gptq, _self_]\ngroup_size: 100\n")
    assert "The new side is refused: Groups of 100" in succeeds(
        "diff", "HEAD:recipes/child.yaml", "recipes/child.yaml"
    )
    monkeypatch.chdir("recipes")
    assert not diff("HEAD:recipes/child.yaml", "HEAD:./child.yaml")["different"]


def test_a_change_of_layout_reruns_no_calibration(tiny):
    result = diff("dbrx_int8kv", "recipe=dbrx_int8kv parallel.tp=2", f"model.path={tiny()}")
    assert result["rerun"] == ["shard", "export"] and list(
        result["bytes"]["rank1.safetensors"]
    ) == ["new"]


def test_two_outputs(tiny, scored):
    edit_tensors(
        copied(tiny()) / "model.safetensors", lambda tensors: tensors["model.norm.weight"].mul_(2)
    )
    for name, model in (("a", tiny()), ("b", "model")):
        run("recipe=fp8", f"model.path={model}", *scored, output=name)
    result = diff("a", "b")
    assert (
        result["values"] == ["model.norm.weight"]
        and result["metrics"]["kl"]["new"] > result["metrics"]["kl"]["old"]
    )
    assert "No differences" in succeeds("diff", "a", "a", "--exit-code")


def test_a_reviewed_recipe_imports_nothing_and_reads_no_variable(monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    Path("planted.py").write_text(
        "open('ran', 'w').close()\nclass Stage:\n    def run(self, store, ctx): ...\n"
    )
    Path("theirs.yaml").write_text(
        "defaults: [trtllm, _self_]\ndata: {column: '${oc.env:TOKEN}'}\nstages: {x: {_target_: "
        "planted.Stage}}\n"
        "hydra: {searchpath: ['pkg://planted']}\n"
    )
    out = succeeds("diff", "trtllm", "theirs.yaml")
    assert "secret" not in out and "add --trust" in out and not Path("ran").exists()
    Path("theirs.yaml").write_text(Path("theirs.yaml").read_text().partition("hydra")[0])
    assert "secret" in succeeds("diff", "trtllm", "theirs.yaml", "--trust") and Path("ran").exists()


class TestCompare:
    @pytest.fixture
    def sweep(self, tiny, scored):
        job = "recipe=gptq", f"model.path={tiny()}", "quant.effort=round", *scored
        run("-m", *job, "quant.bits=4,8", "dtype=bfloat16,float32", output="sweep")
        return job

    @pytest.mark.further
    def test_only_what_differs_and_the_runs_that_nothing_beats(self, sweep):
        runs = json.loads(succeeds("compare", "sweep", "--json"))
        assert [each["settings"] for each in runs[:2]] == [
            {"quant.bits": 4, "dtype": name} for name in ("bfloat16", "float32")
        ]
        assert [each["best"] for each in runs] == [True, False, True, False]
        assert 4.5 < runs[0]["bits_per_weight"] < 6 and runs[0]["kl"] > 10 * runs[2]["kl"]
        succeeds("compare", "sweep", "--html", "page.html")
        page = Path("page.html").read_text()
        assert "<svg" in page and "<script" not in page and "src=" not in page

    @pytest.mark.further
    def test_errors_are_paired_and_a_failed_run_is_never_best(self, sweep):
        command("run", *sweep, "quant.bits=2", "evaluate.max_kl=0.001", "output=sweep/failed")
        run(*sweep, "quant.negative_scales=true", output="sweep/negative")
        failed, negative, plain, *_ = json.loads(
            succeeds("compare", "sweep", "--json", "--baseline", "sweep/negative")
        )
        assert failed["failed"] and not failed["best"] and failed["bytes"] < plain["bytes"]
        own, other = ([kl for _, kl in each["windows"]] for each in (plain, negative))
        assert plain["kl_error"] == pytest.approx(statistics.stdev(own) / 8**0.5)
        assert plain["kl_change_error"] == pytest.approx(
            statistics.stdev(map(operator.sub, own, other)) / 8**0.5
        )
        assert plain["kl_change"] == pytest.approx(
            statistics.mean(own) - statistics.mean(other), rel=1e-3
        )
        text = succeeds("compare", "sweep", "--markdown", "--baseline", "negative")
        assert text.startswith("| run | ") and "| baseline |" in text and "The frontier: " in text

    @pytest.mark.further
    def test_it_fits_a_terminal_and_ranks_each_engines_outputs_apart(self, sweep):
        run("recipe=gguf", *sweep[1:], "quant.type=Q8_0", output=f"sweep/{'long' * 12}")
        run(*sweep, "export=compressed_tensors", output="sweep/resumed")
        text = succeeds("compare", "sweep", "--baseline", "resumed")
        assert (
            max(map(len, text.splitlines())) <= 100
            and "_target_" not in text
            and "export=GgufFile" in text
        )
        runs = {each["format"]: each for each in json.loads(succeeds("compare", "sweep", "--json"))}
        assert runs["compressed_tensors"]["resumed"] and " s+ " in text and " s " in text
        worst = manifest(f"sweep/{'long' * 12}")["metrics"] | {"kl": 1.0}
        edit_json(f"sweep/{'long' * 12}/quantkiln.json", metrics=worst)
        assert json.loads(succeeds("compare", "sweep", "--json"))[0]["best"]

    @pytest.mark.further
    def test_scores_on_different_text_are_not_ranked(self, sweep):
        run(*sweep, "evaluate.samples=2")
        assert "scored on different text" in command("compare", "sweep", "out").err


def test_a_users_text_stays_text(tiny):
    job = "recipe=convert", "export=gguf", f"model.path={tiny()}"
    for number, value in enumerate(["<b>x", "=1+1", "[red]a|b\x1b[0m"]):
        run(*job, f"export.model_name='{value}'", output=f"sweep/{number}")
    terminal = succeeds("compare", "sweep", "--html", "page.html")
    assert "<b>x" in terminal and "=1+1" in terminal and "[red]a|b\\x1b[0m" in terminal
    page = Path("page.html").read_text()
    assert "&lt;b&gt;x" in page and "<b>" not in page
    rows = csv.DictReader(io.StringIO(succeeds("compare", "sweep", "--csv")))
    assert [row["export.model_name"] for row in rows][:2] == ["<b>x", "'=1+1"]
    changes = succeeds("diff", "sweep/0", "sweep/2", "--markdown")
    assert r"| export.model_name | &lt;b&gt;x | \[red\]a\|b\\x1b\[0m |" in changes


def test_an_edit_to_a_stages_file_is_a_change():
    for folder, body in (("old", "pass"), ("new", "raise SystemExit")):
        Path(folder).mkdir()
        Path(folder, "own.py").write_text(f"class Own: {body}")
        Path(folder, "mine.yaml").write_text(
            "defaults: [fp8, _self_]\nstages: {own: {_target_: own.Own}}"
        )
    result = command("diff", "old/mine.yaml", "new/mine.yaml", "--exit-code", "--json")
    assert result.code == 1 and json.loads(result.out)["stages"] == {"own": "code changed"}


def test_noise_is_not_ranked(tiny, scored):
    output = run("recipe=fp8", f"model.path={tiny()}", *scored)
    for name, kls in {
        "a": [1, 3, 1, 3],
        "noisier": [3, 1, 3, 1.4],
        "worse": [1.1, 3.1, 1.1, 3.11],
    }.items():
        metrics = manifest(output)["metrics"] | {
            "kl": sum(kls) / 4,
            "windows": [[64, kl] for kl in kls],
        }
        metrics |= {"kinds": {"ids": metrics | {"kinds": None}}}
        edit_json(copied(output, f"sweep/{name}") / "quantkiln.json", metrics=metrics)
    assert [each["best"] for each in json.loads(succeeds("compare", "sweep", "--json"))] == [
        True,
        True,
        False,
    ]


def test_the_tail_of_the_kl_is_what_transformers_gives(tiny, scored):
    output = run(
        "recipe=gptq",
        "quant.effort=round",
        "export=compressed_tensors",
        f"model.path={tiny()}",
        *scored,
    )
    p, q = (pretrained(each)(IDS).logits.log_softmax(-1) for each in (tiny(), output))
    kl, metrics = (p.exp() * (p - q)).sum(-1), manifest(output)["metrics"]
    assert metrics["kl_p99"] == pytest.approx(
        float(kl.quantile(0.99, interpolation="higher")), rel=0.02
    )
    assert [value for _, value in metrics["windows"]] == pytest.approx(
        kl.mean(1).tolist(), rel=0.02
    )


def test_a_text_with_other_content_or_an_imported_file_is_a_change(tiny, monkeypatch):
    monkeypatch.setattr("sys.path", sys.path.copy())
    Path("reviewed_stage.py").write_text(
        "import reviewed_helper\nclass Own:\n    def run(self, store, ctx): ...\n"
    )
    Path("reviewed_helper.py").write_text("SHARE = 1\n")
    keys = {
        "model": {"path": str(tiny())},
        "data": {"path": "ids.jsonl", "samples": 2, "seq_len": 64},
    }
    stages = {"own": {"_target_": "reviewed_stage.Own"}}
    Path("mine.yaml").write_text(
        json.dumps(
            {"defaults": ["fp8", {"override /kv": "fp8"}, "_self_"], **keys, "stages": stages}
        )
    )
    write_ids(Path("ids.jsonl"))
    commit()
    sides = run("recipe=mine.yaml"), "HEAD:mine.yaml"
    for words in ([], ["--trust"]):
        assert not any(diff(side, "mine.yaml", *words)["different"] for side in sides)
    write_ids(Path("ids.jsonl"), IDS.flip(0))
    Path("reviewed_helper.py").write_text("SHARE = 2\n")
    for side in sides:
        result = diff(side, "mine.yaml")
        assert (result["inputs"], result["code"]) == (["ids.jsonl"], ["reviewed_helper.py"])
        assert {"calibrate", "quantize", "own"} <= set(result["rerun"])
    assert not diff(*sides)["different"]


def test_markdown_leads_with_consequences_and_takes_new_and_deleted_recipes(tiny):
    Path("old.yaml").write_text("defaults: [gptq, _self_]\n")
    commit()
    Path("old.yaml").rename("new.yaml")
    model = f"model.path={tiny()}"
    lines = succeeds("diff", "gptq", "gptq quant.bits=3", model, "--markdown").splitlines()
    assert [line.split(":")[0] for line in lines[:3]] == [
        "- Size",
        "- Loads in",
        "- Would run again",
    ]
    assert "sglang and vllm before, no engine after" in lines[1]
    assert sum("up_proj.qweight" in line for line in lines) == 1
    assert succeeds("diff", "HEAD:new.yaml", "new.yaml", model, "--markdown").startswith(
        "- The recipe is new.\n- Size"
    )
    assert diff("HEAD:old.yaml", "old.yaml")["recipe"] == "deleted"
    assert "Neither side" in command("diff", "HEAD:none.yaml", "none.yaml").err
    refused = command("diff", "gptq", "gptq quant.group_size=100", model, "--markdown")
    assert refused.code and refused.out.startswith("- The new side is refused")


def test_plan_has_a_row_for_each_point(tiny, data):
    words = (
        "plan",
        "-m",
        "recipe=gptq",
        f"model.path={tiny()}",
        *data,
        "quant.bits=4,5",
        "export=gptq,compressed_tensors",
    )
    points = json.loads((result := command(*words, "--json")).out)
    assert [each.get("shared") for each in points] == [
        {"solve": [2], "reference": [2, 4], "evaluate": [2]},
        {"solve": [1], "reference": [1, 4], "evaluate": [1]},
        None,
        {"reference": [1, 2]},
    ]
    assert result.code == 1 and "cannot hold INT5" in points[2]["refused"]
    assert "solve with 2" in command(*words).out.splitlines()[1]


def test_rules_are_shown_one_by_one_and_a_budgets_guess_is_not(tiny):
    sides = (f"gptq quant.rules=[{{match:a,bits:8}},{{match:b,bits:{bits}}}]" for bits in (2, 3))
    text = succeeds("diff", *sides, "--markdown")
    assert '| quant.rules: b | {"bits": 2} | {"bits": 3} |' in text and "rules: a" not in text
    result = diff(
        "fit budget.bits=6", "fit budget.bits=7", f"model.path={tiny(num_hidden_layers=1)}"
    )
    assert result["size"]["old"] < result["size"]["new"] and not result["tensors"]


def test_compare_leaves_out_settings_that_did_not_apply(tiny, data):
    model = f"model.path={tiny(num_hidden_layers=1)}"
    run("recipe=gguf", model, "quant.effort=round", "quant.type=Q4_0", "data.samples=3", output="a")
    run("recipe=gguf", model, "quant.effort=round", "quant.type=Q8_0", output="b")
    run(
        "recipe=gptq",
        model,
        "quant.effort=fast",
        "quant.damping=0.5",
        *data,
        "evaluate.enabled=false",
        output="c",
    )
    settings = [
        each["settings"] for each in json.loads(succeeds("compare", "a", "b", "c", "--json"))
    ]
    assert settings[0].keys() - settings[2].keys() == {"quant.type"}
    assert not [
        key
        for each in settings
        for key in each
        if key.startswith(("data.", "evaluate.", "quant.damping"))
    ]
