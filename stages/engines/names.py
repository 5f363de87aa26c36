"""The words in which engines are described: formats, kinds of layer, and forms of encoding."""

from stages.models.table import StoredTensor
from stages.numerics.grids import Encoding

USUAL_GROUPS = (128, 64, 32)  # the sizes that engines have kernels for

# Formats.
CT = "compressed_tensors"
FOLDERS = "compressed_tensors gptq awq fp8 modelopt hf"

# Kinds, as `kind_of` gives them.
LINEAR = "linear transposed"
EXPERTS = "expert unstacked"

# Forms, as `form_of` gives them.
W8A8 = "int8/channel/dynamic"
FP8_STATIC = "float8/tensor/static"
FP8_BLOCKS = "float8/block/dynamic"
FP8_DYNAMIC = "float8/channel/dynamic"
FP8_TENSOR = "float8/tensor/dynamic"

# The language models that the tests run in llama.cpp and MLX.
TESTED_MODELS = """deepseek_v3 gemma2 gemma3_text gemma4_text gemma4_unified_text glm4_moe
    glm4_moe_lite glm_moe_dsa gpt2 gpt_oss granite granitemoe granitemoehybrid lfm2 lfm2_moe llama
    minimax_m2 ministral3 mistral mixtral nemotron_h olmo2 olmo3 phi3 qwen2 qwen2_moe qwen3
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl_moe_text qwen3_vl_text smollm3"""
# The vision models that they run in llama.cpp, with their tower.
TESTED_TOWERS = "gemma3 idefics3 mistral3 qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe smolvlm"

_NAMES_BY_PRECISION = {"e4m3": "nvfp4", "e8m0": "mxfp4"}  # forms that their scales' type names


def kind_of(stored: StoredTensor) -> str:
    """The kind of a tensor's layers, as engines tell them apart.

    Most have the kind of their weight: "linear", "head", "embedding", or "expert" for one that is
    stored by itself. A "transposed" layer is stored as [inputs, outputs]. Experts that the float
    model holds in one tensor are "unstacked" if they get a tensor each once they are quantized, and
    otherwise "joined".
    """
    if stored.experts:
        return "unstacked" if stored.apart else "joined"
    return "transposed" if stored.transposed else stored.first.kind


def form_of(encoding: Encoding) -> str:
    """An encoding in three words, such as int4/group/float.

    They are the grid (with a z for zero points), what shares a scale, and the activations.
    """
    grid = encoding.grid
    name = _NAMES_BY_PRECISION.get(encoding.precision, f"{grid.kind}{grid.bits}")
    if not grid.symmetric:
        name += "z"
    return f"{name}/{_scope_of(encoding)}/{encoding.inputs or 'float'}"


def _scope_of(encoding: Encoding) -> str:
    """The word for what shares a scale."""
    rows, group = encoding.block
    if not rows:
        return "tensor"
    if rows > 1:
        return "block"
    if not group:
        return "channel"
    return "group" if group in USUAL_GROUPS else "other"
