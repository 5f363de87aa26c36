"""llama.cpp, build 9222. The format refuses what it would not run."""

from stages.engines.checkpoint_view import CheckpointView
from stages.engines.engine import Engine, Known


def _command(written: CheckpointView) -> str:
    pictures = (f" --mmproj DIR/{name}" for name in written.files if name.startswith("mmproj"))
    return f"llama-server --model DIR/{next(iter(written.files))}{''.join(pictures)}"


LLAMA_CPP = Engine("llama_cpp", "llama.cpp", (Known("run", "gguf", "*"),), (), _command)
