"""Each installs into a new environment, and so takes minutes."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, environment

pytestmark = pytest.mark.slow


def wheel():
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", "../dist", ROOT], check=True)
    return next(Path("../dist").glob("*.whl"))


@pytest.mark.parametrize("source", [wheel, lambda: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_the_bare_recipe_runs_from_an_empty_folder(source):
    programs = environment(Path("../environment"), source())
    subprocess.run([programs / "run", "recipe=dbrx_int8kv"], check=True)
    subprocess.run([programs / "quantkiln", "verify", "outputs/dbrx_int8kv"], check=True)
    assert Path("outputs/dbrx_int8kv/rank0.safetensors").stat().st_size > 10**6
