"""Ollama 0.24. It runs some families with llama.cpp's code, and others with its own."""

from stages.engines.engine import Engine, Known, Limit

_RUN = "llama"
_KNOWN = (Known("run", "gguf", "*", families="*"),)
# fmt: off
_LIMITS = (
    Limit("refuses", "a split file", "Use export.max_shard_gb=null.", "server/create.go",
          whole=lambda written: any("-of-" in name for name in written.files)),
)
# fmt: on

OLLAMA = Engine("ollama", "Ollama", _KNOWN, _LIMITS, lambda _: "ollama create NAME --file DIR/Modelfile")
