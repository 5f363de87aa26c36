import csv
import io
import json
import subprocess
from pathlib import Path

import pytest
from support import command, copied, edit_tensors, run, succeeds


def diff(*words):
    return json.loads(succeeds("diff", *words, "--json"))


def commit():
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "edit"],
    ):
        subprocess.run(["git", *words], check=True, capture_output=True)


def test_a_commit_to_a_parent_or_a_preset_shows_in_the_child(tiny, monkeypatch):
    for folder in ("recipes", "configs/quant"):
        Path(folder).mkdir(parents=True)
    parent = "defaults: [gptq, override /quant: team, _self_]\nquant: {bits: %d}\n"
    Path("configs/quant/team.yaml").write_text("defaults: [gptq, _self_]\n")
    Path("recipes/parent.yaml").write_text(parent % 4)
    Path("recipes/child.yaml").write_text(f"defaults: [parent, _self_]\nmodel: {{path: {tiny()}}}\n")
    commit()
    Path("recipes/parent.yaml").write_text(parent % 8)
    commit()
    result = diff("HEAD~1:recipes/child.yaml", "HEAD:recipes/child.yaml")
    assert result["keys"] == {"quant.bits": {"old": 4, "new": 8}} and result["rerun"] == ["quantize", "shard", "export"]
    assert result["tensors"]["model.layers.0.mlp.up_proj.qweight"] == {
        "old": "int32 [32, 384]",
        "new": "int32 [64, 384]",
    }
    assert result["bytes"]["model.safetensors"]["new"] > result["bytes"]["model.safetensors"]["old"]
    assert [
        command("diff", f"{rev}:recipes/child.yaml", "child", "--exit-code").code for rev in ("HEAD", "HEAD~1", "x")
    ] == [0, 1, 2]
    Path("configs/quant/team.yaml").write_text("defaults: [gptq, _self_]\ngroup_size: 100\n")
    assert "The new side is refused: Groups of 100" in succeeds("diff", "HEAD:recipes/child.yaml", "recipes/child.yaml")
    monkeypatch.chdir("recipes")
    assert not diff("HEAD:recipes/child.yaml", "HEAD:./child.yaml")["different"]


def test_a_change_of_layout_reruns_no_calibration(tiny):
    result = diff("dbrx_int8kv", "recipe=dbrx_int8kv parallel.tp=2", f"model.path={tiny()}")
    assert result["rerun"] == ["shard", "export"] and list(result["bytes"]["rank1.safetensors"]) == ["new"]


def test_two_outputs(tiny, scored):
    edit_tensors(copied(tiny()) / "model.safetensors", lambda tensors: tensors["model.norm.weight"].mul_(2))
    for name, model in (("a", tiny()), ("b", "model")):
        run("recipe=fp8", f"model.path={model}", *scored, output=name)
    result = diff("a", "b")
    assert result["values"] == ["model.norm.weight"] and result["metrics"]["kl"]["new"] > result["metrics"]["kl"]["old"]
    assert "No differences" in succeeds("diff", "a", "a", "--exit-code")


def test_a_reviewed_recipe_imports_nothing_and_reads_no_variable(monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    Path("planted.py").write_text("open('ran', 'w').close()\nclass Stage:\n    def run(self, store, ctx): ...\n")
    Path("theirs.yaml").write_text(
        "defaults: [trtllm, _self_]\ndata: {column: '${oc.env:TOKEN}'}\nstages: {x: {_target_: planted.Stage}}\n"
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

    def test_scores_on_different_text_are_not_ranked(self, sweep):
        run(*sweep, "evaluate.samples=2")
        assert "scored on different text" in command("compare", "sweep", "out").err


def test_a_users_text_stays_text(tiny):
    values = ["<b>x", "=1+1", "[red]a|b\x1b[0m"]
    for number, value in enumerate(values):
        run("recipe=fp8", f"model.path={tiny()}", f"data.column='{value}'", output=f"sweep/{number}")
    terminal = succeeds("compare", "sweep", "--html", "page.html")
    assert "<b>x" in terminal and "=1+1" in terminal and "[red]a|b\\x1b[0m" in terminal
    assert "&lt;b&gt;x" in Path("page.html").read_text() and "<b>" not in Path("page.html").read_text()
    assert [row["data.column"] for row in csv.DictReader(io.StringIO(succeeds("compare", "sweep", "--csv")))][:2] == [
        "<b>x",
        "'=1+1",
    ]
    assert r"| data.column | &lt;b&gt;x | \[red\]a\|b\\x1b\[0m |" in succeeds(
        "diff", "sweep/0", "sweep/2", "--markdown"
    )


def test_an_edit_to_a_stages_file_is_a_change():
    for folder, body in (("old", "pass"), ("new", "raise SystemExit")):
        Path(folder).mkdir()
        Path(folder, "own.py").write_text(f"class Own: {body}")
        Path(folder, "mine.yaml").write_text("defaults: [fp8, _self_]\nstages: {own: {_target_: own.Own}}")
    result = command("diff", "old/mine.yaml", "new/mine.yaml", "--exit-code", "--json")
    assert result.code == 1 and json.loads(result.out)["stages"] == {"own": "code changed"}
