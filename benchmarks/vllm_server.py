"""Answers many questions with one import of vLLM, in vLLM's environment: each in a forked process
of its own.

Each line of input is a folder with question.json. A line of output says that the attempt has ended.

usage: vllm_server.py VLLM_QUESTION_PY
"""

import json
import os
import runpy
import signal
import sys
from contextlib import suppress
from pathlib import Path

SECONDS = 240


def serve() -> None:
    asking = runpy.run_path(sys.argv[1])
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ.update(asking["ENVIRONMENT"])
    import vllm.v1.worker.cpu_worker  # noqa: F401
    import vllm_stand_ins

    for line in sys.stdin:
        folder = Path(line.strip())
        if not (child := os.fork()):
            os.setsid()
            signal.alarm(SECONDS)
            log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(log, 1), os.dup2(log, 2)
            question = json.loads((folder / "question.json").read_text())
            if question["stand_ins"]:
                vllm_stand_ins.install()
            (folder / "answer.json").write_text(json.dumps(asking["answer"](question)))
            os._exit(0)
        os.waitpid(child, 0)
        with suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
        print(file=replies, flush=True)


if __name__ == "__main__":
    serve()
