"""llama.cpp, build 9222."""

from stages.engines.engine import Engine, Known
from stages.models.gguf_families import GGUF_FAMILIES

_FAMILIES = " ".join(name for family in GGUF_FAMILIES for name in family.model_types)
_KNOWN = (Known("run", "gguf", "*", "*", _FAMILIES),)

LLAMA_CPP = Engine("llama_cpp", "llama.cpp", _KNOWN, (), lambda _: "llama-server --model DIR/model.gguf")
