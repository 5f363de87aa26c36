"""Each installs into a new environment, and so takes minutes."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, build_model, environment, manifest

pytestmark = pytest.mark.slow


def wheel():
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", "../dist", ROOT],
        check=True,
    )
    return next(Path("../dist").glob("*.whl"))


@pytest.mark.parametrize("source", [wheel, lambda: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_the_readmes_first_commands_work_from_an_empty_folder(source):
    programs = environment(Path("../environment"), source())
    subprocess.run([programs / "run", "recipe=dbrx_int8kv"], check=True)
    subprocess.run([programs / "quantkiln", "verify", "outputs/dbrx_int8kv"], check=True)
    local = build_model(
        Path("local"), "dbrx"
    )  # with no network, which a namespace of its own lacks
    job = "recipe=dbrx_int8kv", f"model.path={local}", "output=offline"
    subprocess.run(["unshare", "--map-root-user", "--net", programs / "run", *job], check=True)
    assert len(manifest("offline")["metrics"]["kinds"]) == 5
    block = re.search(r"```sh\n(run .*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    for program, *words in (shlex.split(line, comments=True) for line in block.splitlines()):
        brief = ["data.samples=2", "evaluate.samples=1"] if "recipe=gguf" in words else []
        subprocess.run([programs / program, *words, *brief], check=True)
    assert Path("outputs/dbrx_int8kv/rank0.safetensors").stat().st_size > 10**6
