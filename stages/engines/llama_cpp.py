"""llama.cpp. What it cannot be told about a model is refused by the GGUF format itself."""

from stages.engines.engine import Engine

LLAMA_CPP = Engine("llama_cpp", "llama.cpp", "b9222", ("gguf",), (), lambda _: "llama-server --model DIR/model.gguf")
