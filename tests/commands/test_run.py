import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    command,
    copied,
    digests,
    edit_tensors,
    process,
    provenance,
    read_json,
    refusal,
    run,
    succeeds,
)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())
    return name


@pytest.mark.further
def test_the_bare_recipe_is_a_demonstration_and_says_so():
    out = succeeds("run", "recipe=dbrx_int8kv")
    assert (
        "miniature DBRX" in out and "Next: trtllm-build --checkpoint_dir outputs/dbrx_int8kv" in out
    )
    assert (
        read_json("outputs/dbrx_int8kv/config.json")["quantization"]["kv_cache_quant_algo"]
        == "INT8"
    )
    assert "Identical" in succeeds("replay", "outputs/dbrx_int8kv")


def test_every_problem_of_a_graph_is_reported_at_once():
    recipe = """
defaults: [trtllm, _self_]
paralel: {tp: 2}
stages:
  load: {needs: [export]}
  shard: {needs: [quantise], colour: red}
  export: {needs: [load]}
  mine: {_target_: nowhere.Mine}
"""
    message = refusal(
        f"recipe={write('bad.yaml', recipe)}", "data.samples=many", "data.smaples=1", "workers=0"
    )
    for part in (
        "a cycle",
        "quantise, which is no stage. Did you mean quantize?",
        "stages.shard.colour is not an option",
    ):
        assert part in message
    for part in (
        "data.samples must be a whole number",
        "Did you mean data.samples?",
        "workers must be",
        "import nowhere.Mine",
    ):
        assert part in message
    assert "paralel is a key that no stage reads. Did you mean parallel?" in message


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Name a recipe"),
        ("recipe=gtpq", "Did you mean gptq?"),
        ("gptq", "recipe=gptq"),
        ("recipe=trtllm quant=w8a61", "Did you mean w8a16?"),
        ("recipe=trtllm data=my.txt", "data.path="),
        ("recipe=trtllm quant.bits=4", "Choose a preset of quant that has it"),
        ("recipe=trtllm --tp_size 2", "Write parallel.tp=2"),
        (
            "--model_dir=/m --int8_kv_cache --n_layer 4",
            "Write model.path=/m\n- --int8_kv_cache is a flag",
        ),
        ("recipe=trtllm parallel.tp=1,2", "Add -m"),
        ("recipe=gptq quant.exclude=[a(]", "Quote the value"),
        ("recipe=reshard quant=w8a16", "quant has no effect in recipe=reshard"),
        ("recipe=evaluate evaluate.enabled=false", "set evaluate.enabled=true"),
        ("recipe=trtllm model.path=./nowhere", "does not exist"),
        ("recipe=trtllm dtype=${nothing}", "does not compose"),
    ],
)
def test_mistakes_get_their_remedy(words, message):
    assert message in refusal(*words.split())


@pytest.mark.parametrize(
    "name", ["with space", "a[1]", "a=b", "a,b", "módèl-模型", "a~b", "(x) 'y'", "2024", "~/home"]
)
@pytest.mark.quick("with space", "a,b")
def test_odd_paths_just_work(tiny, ids_file, name, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    folder = copied(tiny(num_hidden_layers=1), Path(name).expanduser() / "model").parent
    shutil.copy(ids_file, folder)
    write(
        folder / "mine.yml",
        "\ufeffdefaults:\r\n  - dbrx_int8kv\r\n  - _self_\r\ndata:\r\n  seq_len: 16\r\n",
    )
    job = f"recipe={name}/mine.yml", f"model.path={name}/model", f"data.path={name}/ids.jsonl"
    succeeds("verify", run(*job, output=f"{name}/out"))
    succeeds("run", "-m", *job, "parallel.tp=1,2", f"output={name}/sweep")
    assert len(os.listdir(folder / "sweep")) == 2


def test_copied_recipes_and_own_presets(tiny):
    succeeds("copy", "trtllm")
    assert "exists" in command("copy", "trtllm").err
    write("recipes/fp8.yaml", "# Ours.\ndefaults: [fp8, override /quant: ours, _self_]\n")
    write("configs/quant/ours.yml", "defaults: [w8a8, _self_]\n")
    write("configs/config.yaml", "another: program\n")
    assert json.loads(succeeds("list", "--json"))["recipe"]["fp8"] == "Ours."
    assert "int-quantized" in succeeds("plan", "recipe=fp8", f"model.path={tiny()}", "--config")
    assert "tp: 4" in succeeds("run", "recipe=trtllm", "parallel.tp=4", "--cfg", "job")


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 300_000, "larger than the limit"),
        ("a: " + "[" * 200 + "]" * 200, "nests deeper than the limit"),
        (BOMB, "Check its aliases"),
        ("a: &a [*a]", "Check its aliases"),
        (
            "a0: x\n" + "".join(f"a{n + 1}: '{f'${{a{n}}}' * 9}'\n" for n in range(12)),
            "Check its interpolations",
        ),
        ("a: ${b}\nb: ${a}", "form a cycle"),
        ("defaults: [limit]", "forms a cycle"),
        ("a: 1\na: 2", "duplicate key"),
        ("- a", "no mapping"),
        ("a: !!python/object/apply:os.mkdir [ran]", "Correct the YAML"),
    ],
    ids=range(10),
)
def test_recipes_past_the_limits(text, message):
    assert message in refusal(f"recipe={write('limit.yaml', text)}")


class TestSweeps:
    @pytest.mark.further
    def test_a_failing_point_stops_no_other_and_running_again_finishes_the_rest(self, tiny):
        edit_tensors(
            copied(tiny()) / "model.safetensors",
            lambda tensors: tensors["lm_head.weight"][0].fill_(1e6),
        )
        sweep = (
            "run",
            "-m",
            "recipe=trtllm",
            "model.path=model",
            "dtype=float16,float32",
            "parallel.tp=2,3",
            "output=sweep",
        )
        result = command(*sweep)
        assert result.code == 1 and result.err.index("tp-3 is refused") < result.err.index(
            "write: started"
        )
        assert (
            "failed: lm_head.weight" in result.out
            and Path("sweep/dtype-float32_parallel.tp-2/config.json").exists()
        )
        assert "already done" in command(*sweep).out

    @pytest.mark.further
    def test_a_recipe_declares_one_and_an_override_wins(self, tiny):
        write(
            "grid.yaml",
            "defaults: [fp8, _self_]\nsweep:\n  quant: [w8a8, fp8_dynamic]\n  parallel.tp: [1, "
            "2]\n",
        )
        assert len(os.listdir(run("recipe=grid.yaml", f"model.path={tiny()}"))) == 4
        fewer = run("recipe=grid.yaml", f"model.path={tiny()}", "parallel.tp=2", output="fewer")
        assert sorted(os.listdir(fewer)) == ["quant-fp8_dynamic", "quant-w8a8"]

    @pytest.mark.further
    def test_names_can_be_passed_back(self, tiny):
        out = run(
            "-m",
            "recipe=glob(fp*)",
            f"model.path={tiny()},{tiny('qwen2')}",
            "quant.exclude=[*down_proj],[*o_proj,*down_proj]",
        )
        assert len(os.listdir(out)) == 4 and not any(
            set(name) & set("=,[]* /") for name in os.listdir(out)
        )

    def test_too_many_points(self):
        assert "limit of 1000 points" in refusal(
            "-m", "recipe=trtllm", "seed=range(0,1000000000000)"
        )

    @pytest.mark.parametrize(
        "launcher", ["joblib", pytest.param("submitit_local", marks=pytest.mark.slow)]
    )
    @pytest.mark.further
    def test_launchers(self, tiny, launcher):
        pytest.importorskip(f"hydra_plugins.hydra_{launcher.partition('_')[0]}_launcher")
        job = "recipe=trtllm", f"model.path={tiny()}"
        with process(
            "run", "-m", *job, "parallel.tp=1,2", f"hydra/launcher={launcher}", "output=sweep"
        ) as sweep:
            _, err = sweep.communicate()
        assert sweep.returncode == 0, err
        assert digests("sweep/parallel.tp-2") == digests(run(*job, "parallel.tp=2"))


def test_a_users_own_pipeline_and_stages_modules_do_not_break_the_command():
    write("pipeline.py", "raise SystemExit('mine')")
    write("stages.py", "class Mine:\n    def run(self, store, ctx): ...\n")
    with process("diff", "trtllm", "fp8") as working:
        assert "Would run again" in working.communicate()[0]
    assert "stages.py is hidden by the installed module" in refusal(
        "recipe=trtllm", "+stages.mine._target_=stages.Mine"
    )


@pytest.mark.parametrize(
    ("words", "heavy"),
    [
        ("run --help", "torch"),
        ("list", "torch"),
        ("diff gptq fp8", "torch"),
        ("run recipe=trtllm", "transformers"),
    ],
)
@pytest.mark.further
def test_nothing_heavy_is_imported_before_it_is_needed(words, heavy):
    code = (
        f"import sys, quantkiln.cli as cli; sys.exit(cli.dispatch({words.split()}) or "
        f"{heavy!r} in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("defaults: [smooth, _self_]\nsmooth: {alfa: 0.9}", "Did you mean smooth.alpha?"),
        (
            "defaults: [trtllm, _self_]\nstages: {lost: {_target_: stages.Smooth, needs: "
            "[calibrate]}}",
            "no output uses",
        ),
        ("defaults: [reshard, override /quant: w4a16, _self_]", "quant has no effect"),
    ],
)
def test_a_recipes_own_keys_that_would_do_nothing(recipe, message):
    write("mine.yaml", recipe)
    assert message in refusal("recipe=mine.yaml")


@pytest.mark.parametrize("word", ["owner/model", "./my model", "theirs.gguf"])
def test_a_model_by_itself_is_answered_with_the_command_that_was_meant(word):
    assert f"run recipe=gguf {shlex.quote(f'model.path={word}')}" in command("run", word).err
    assert "recipe=recipes/a.yaml" in command("run", "recipes/a.yaml").err


@pytest.mark.parametrize(
    "key",
    [
        "budget.gb",
        "budget.bits",
        "budget.kl",
        "export.max_shard_gb",
        "memory.hidden_gb",
        "memory.ram_gb",
        "cache.max_gb",
    ],
)
@pytest.mark.quick("budget.gb")
def test_a_size_without_end_is_no_limit(tiny, data, scored, key):
    model = tiny(num_hidden_layers=1, hidden_size=64, intermediate_size=64)
    job = "recipe=fit", "export=gguf", "quant.effort=round", f"model.path={model}", *data, *scored
    output = run(*job, f"{key}=1e300", *([] if "budget" in key else ["budget.gb=1"]))
    assert (list(provenance(output)["budgeted"]) == ["Q8_0"]) == (key != "budget.kl")


def test_a_recipes_help_has_its_purpose_and_its_own_keys():
    fit, scales = (
        succeeds("run", f"recipe={name}", "--help") for name in ("fit", "extract_kv_scales")
    )
    assert (
        "The most accurate checkpoint" in fit
        and "budget.context" in fit
        and "quant.type" not in fit
    )
    assert "scales.in_place" in scales and "data.path" not in scales


def test_a_sweep_of_one_value_is_named_as_the_points_beside_it(tiny):
    job = "-m", "recipe=gptq", "quant.effort=round", f"model.path={tiny(num_hidden_layers=1)}"
    run(*job, "quant.bits=4,8")
    assert sorted(path.name for path in run(*job, "quant.bits=3").iterdir()) == [
        f"quant.bits-{n}" for n in (3, 4, 8)
    ]
