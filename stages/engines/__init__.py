"""What each engine is known to load and to do differently, and how to ask a real one."""

from typing import Literal

from stages.engines.llama_cpp import LLAMA_CPP
from stages.engines.mlx import MLX, MLX_VLM
from stages.engines.ollama import OLLAMA
from stages.engines.sglang import SGLANG
from stages.engines.transformers import TRANSFORMERS
from stages.engines.trtllm import TRTLLM
from stages.engines.vllm import VLLM

EngineName = Literal[
    "vllm", "sglang", "trtllm", "llama_cpp", "ollama", "mlx", "mlx_vlm", "transformers"
]
ENGINES = {
    engine.name: engine
    for engine in (VLLM, SGLANG, TRTLLM, LLAMA_CPP, OLLAMA, MLX, MLX_VLM, TRANSFORMERS)
}
