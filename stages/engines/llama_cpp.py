"""llama.cpp. It reads GGUF alone, which quantkiln does not write."""

from stages.engines.engine import Engine

LLAMA_CPP = Engine("llama_cpp", "llama.cpp", "b9222", ("gguf",), (), lambda _: "llama-server --model DIR/model.gguf")
