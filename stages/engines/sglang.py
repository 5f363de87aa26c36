"""What is known of SGLang, on CUDA.

Sources are under sglang/srt/, and Q/ is layers/quantization/.
"""

from __future__ import annotations

import math
import shlex
from pathlib import Path

from pipeline.context import Context
from pipeline.errors import listed
from pipeline.text import Text, sentence
from stages.engines.checkpoint_view import CheckpointView, KernelCall
from stages.engines.engine import Engine, Known, Limit, above_one, flags, gpt_oss_as_published
from stages.engines.names import (
    CT,
    EXPERTS,
    FOLDERS,
    FP8_BLOCKS,
    FP8_DYNAMIC,
    FP8_STATIC,
    FP8_TENSOR,
    LINEAR,
    W8A8,
)
from stages.engines.vllm import DRAFTERS, FP8_EXPERTS, TIED_HEADS, has_own_head

# From models/: the families that build the head with the quantization config.
_HEADS = """afmoe apertus arcee deepseek_v[23] deepseek_v32 ernie4_5_moe exaone exaone4 exaone_moe
    falcon_h1 gemma3_text gemma4_text glm4 glm4_moe glm4_moe_lite glm_moe_dsa gptj granite
    granitemoe granitemoehybrid hunyuan_v1_* kimi_linear laguna lfm2 lfm2_moe llama longcat_flash
    mimo_v2_flash minimax_m2 ministral3 mistral nemotron_h olmo olmo2 olmoe phi phi3 qwen2 qwen2_moe
    qwen3 qwen3_5_text qwen3_5_moe_text qwen3_moe qwen3_next starcoder2"""
# Those that build it without.
_FLOAT_HEADS = "dbrx gpt2 gpt_oss mamba2 minicpm3 mixtral opt stablelm"
# The other families that it has.
_OTHERS = """cohere cohere2 gemma gemma2 gemma3 gemma3n gemma4 glm4v glm4v_moe gpt_bigcode llama4
    llama4_text llava mistral3 qwen2_vl qwen2_5_vl qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe"""
# Those that read kv_cache_scales.json.
_KV_FILES = "llama mistral qwen2 qwen3 opt glm4 solar hunyuan mimo mimo_v2 arcee apertus"

_MARLIN = "int[48]/group/float int4z/group/float"
_FP8 = f"{FP8_DYNAMIC} {FP8_STATIC} {FP8_TENSOR} {FP8_BLOCKS}"

_KNOWN = (
    Known("source", FOLDERS, "model", families=f"{_HEADS} {_FLOAT_HEADS} {_OTHERS}"),
    Known(
        "source",
        FOLDERS,
        LINEAR,
        forms=f"{_MARLIN} int[48]/channel/float {_FP8} {W8A8} nvfp4/*/static",
    ),
    Known("source", FOLDERS, "expert", forms=f"{_MARLIN} {_FP8} nvfp4/*/static mxfp4/*/float"),
    Known(
        "source",
        FOLDERS,
        "unstacked",
        forms=f"{_MARLIN} {_FP8}",
        families="llama4_text qwen3_5_moe_text qwen3_vl_moe_text",
    ),
    Known(
        "source", f"{CT} gptq", "head", forms=f"{_MARLIN} int[48]/channel/float", families=_HEADS
    ),
    Known("source", FOLDERS, "kv", forms="FP8", families="llama mistral"),
    DRAFTERS,
    *gpt_oss_as_published("source"),
)


def _command(written: CheckpointView) -> str:
    layout = written.layout
    return "python -m sglang.launch_server --model-path DIR" + flags(
        tp=layout.tp,
        pp_size=above_one(layout.pp),
        ep_size=above_one(layout.moe_ep),
        kv_cache_dtype="fp8_e4m3" if written.has_kv_scales else None,
    )


def announce_kv_file(ctx: Context, path: Path, tp: int, model_type: str) -> None:
    """Reports the command that serves a model with a file of KV scales.

    It warns if SGLang would not read the file for this family.
    """
    families = _KV_FILES.split()
    if model_type not in families:
        names = listed(families, "and", limit=20)
        ctx.warn(f"SGLang reads this file for {names}, and not for {model_type}.")
    command = "python -m sglang.launch_server --model-path MODEL"
    command += flags(tp=tp, kv_cache_dtype="fp8_e4m3")
    file = Text(shlex.quote(str(path)), shlex.quote(path.name))
    ctx.report.commands.append(sentence("{} --quantization-param-path {}", command, file))


def _misses_padded_tiles(call: KernelCall) -> bool:
    """Whether a layer does not fill Marlin's tiles.

    Outputs are padded to 64, and then one side of a tile must be 128 long.
    """
    if call.inputs % 64:
        return True
    padded_outputs = 64 * math.ceil(call.outputs / 64)
    return call.inputs % 128 != 0 and padded_outputs % 128 != 0


_LIMITS = (
    FP8_EXPERTS,
    Limit(
        "misreads",
        "a packed embedding, which it drops",
        "Use quant.embedding=null.",
        source="SGLang's pull request 36137",
        kinds="embedding",
    ),
    Limit(
        "misreads",
        "a head of its own in this family, as it uses the embedding",
        "Keep the two tied.",
        source="models/",
        families=TIED_HEADS,
        whole=has_own_head,
    ),
    Limit(
        "refuses",
        "integers of other than 4 or 8 bits",
        "Use quant.bits=4.",
        source="Q/marlin_utils.py",
        forms="int[23567]*",
    ),
    Limit(
        "refuses",
        "groups other than 32, 64 and 128",
        "Use quant.group_size=auto.",
        source="Q/marlin_utils.py",
        formats=f"gptq {CT}",
        forms="int*/other/*",
    ),
    Limit(
        "refuses",
        "zero points in GPTQ files",
        "Use quant.symmetric=true.",
        source="Q/gptq/gptq.py",
        formats="gptq",
        forms="int?z/*",
    ),
    Limit(
        "refuses",
        "GPTQ layers unless each rank has a multiple of 128 inputs and 64 outputs",
        "Lower parallel.tp, or use recipe=fp8.",
        source="Q/marlin_utils.py",
        formats="gptq",
        kinds=LINEAR,
        layer=lambda call: call.inputs % 128 or call.outputs % 64,
    ),
    Limit(
        "refuses",
        "integer layers whose share on a rank does not fill Marlin's tiles",
        "Lower parallel.tp, or use recipe=fp8.",
        source="Q/compressed_tensors/",
        formats=CT,
        kinds=f"{LINEAR} head",
        forms="int*/float",
        layer=_misses_padded_tiles,
    ),
    Limit(
        "refuses",
        "float experts in GPTQ files",
        "Quantize the experts too.",
        source="Q/gptq/gptq.py",
        formats="gptq",
        whole=lambda written: written.has_float_experts,
    ),
    Limit(
        "refuses",
        "W8A8 experts",
        "Use recipe=fp8, or 'quant.exclude=[*experts*]'.",
        source="Q/compressed_tensors/",
        kinds=EXPERTS,
        forms=W8A8,
    ),
    Limit(
        "refuses",
        "a quantized head in this family",
        "Use quant.head=false.",
        source="models/",
        families=_FLOAT_HEADS,
        kinds="head",
    ),
    Limit(
        "refuses",
        "ModelOpt files other than static FP8 and NVFP4",
        "Use quant=fp8_static.",
        source="Q/modelopt_quant.py",
        formats="modelopt",
        forms="*/dynamic */float",
    ),
    Limit(
        "misreads",
        "FP8 blocks of Llama and Mistral, whose scales it skips",
        "Use quant=fp8_dynamic.",
        source="models/llama.py",
        formats="fp8",
        families="llama mistral",
        forms=FP8_BLOCKS,
    ),
    Limit(
        "misreads",
        "this family's KV scales, which it drops",
        "Use kv=none.",
        source="model_loader/weight_utils.py",
        families="qwen2 qwen3 mixtral granitemoe",
        whole=lambda written: written.has_kv_scales,
    ),
    Limit(
        "refuses",
        "this family's KV scales",
        "Use kv=none.",
        source="model_loader/weight_utils.py",
        families="granite gpt2",
        whole=lambda written: written.has_kv_scales,
    ),
)

SGLANG = Engine(
    name="sglang",
    title="SGLang",
    versions="1.0.1",
    known=_KNOWN,
    limits=_LIMITS,
    command=_command,
)
