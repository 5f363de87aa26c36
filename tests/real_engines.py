"""The real engines that tests ask. One that cannot be installed fails them."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import torch
from support import ROOT

from pipeline.files import locked


def installed(name):
    with locked(ROOT / ".engines/lock"):
        subprocess.run(
            ["make", f".engines/{name}/installed"], cwd=ROOT, check=True, capture_output=True
        )
    return ROOT / ".engines" / name


@contextmanager
def asking(name, script):
    """Gives a function from a checkpoint and token ids [1, length] to an engine's logits [length,
    vocabulary].
    """
    command, running = [installed(name) / "bin/python", ROOT / "tests/engines" / script], []

    quiet = os.environ | {"GGML_NO_BACKTRACE": "1"}  # which would go to its standard output

    def logits(checkpoint, ids, **options):
        if not running:
            running.append(
                subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=quiet
                )
            )
        question = [str(Path(checkpoint).absolute()), ids[0].tolist(), options]
        print(json.dumps(question), file=running[0].stdin, flush=True)
        if not (line := running[0].stdout.readline()):  # a failed assertion ends its process
            raise AssertionError(f"{name} ended with code {running.pop().wait()}")
        answer = json.loads(line)
        assert not isinstance(answer, str), answer
        return torch.tensor(answer)

    try:
        yield logits
    finally:
        for engine in running:
            engine.communicate()
