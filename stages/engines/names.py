"""The words in which engines are described: formats, kinds of layer, and forms of encoding."""

from stages.models.table import StoredTensor
from stages.numerics.grids import Encoding

USUAL_GROUPS = (128, 64, 32)  # that engines have kernels for
CT, FOLDERS = "compressed_tensors", "compressed_tensors gptq awq fp8 modelopt hf"
LINEAR, EXPERTS = "linear transposed", "expert unstacked"
W8A8, FP8_STATIC, FP8_BLOCKS = (
    "int8/channel/dynamic",
    "float8/tensor/static",
    "float8/block/dynamic",
)
FP8_DYNAMIC, FP8_TENSOR = "float8/channel/dynamic", "float8/tensor/dynamic"
# What the tests run in llama.cpp and MLX: language models, and in llama.cpp also vision models with their tower.
TESTED_MODELS = """deepseek_v3 gemma2 gemma3_text gemma4_text gemma4_unified_text glm4_moe glm4_moe_lite glm_moe_dsa
    gpt2 gpt_oss granite granitemoe granitemoehybrid lfm2 lfm2_moe llama minimax_m2 ministral3 mistral mixtral
    nemotron_h olmo2 olmo3 phi3 qwen2 qwen2_moe qwen3 qwen3_5_moe_text qwen3_5_text
    qwen3_moe qwen3_next qwen3_vl_moe_text qwen3_vl_text smollm3"""
TESTED_TOWERS = "gemma3 idefics3 mistral3 qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe smolvlm"


def kind_of(stored: StoredTensor) -> str:
    """Loaders treat apart the layers that the float model transposes, and the experts that it holds in one tensor."""
    if stored.experts:
        return "unstacked" if stored.apart else "joined"
    return "transposed" if stored.transposed else stored.first.kind


def form_of(encoding: Encoding) -> str:
    """The grid (with a z for zero points), what shares a scale, and the activations: int4/group/float."""
    grid, (rows, group) = encoding.grid, encoding.block
    name = {"e4m3": "nvfp4", "e8m0": "mxfp4"}.get(encoding.precision, f"{grid.kind}{grid.bits}")
    scope = (
        "block"
        if rows > 1
        else "group"
        if group in USUAL_GROUPS
        else "other"
        if group
        else "channel"
    )
    return f"{name}{'' if grid.symmetric else 'z'}/{scope if rows else 'tensor'}/{encoding.inputs or 'float'}"
