"""What is known of vLLM, on CUDA.

Sources are under vllm/model_executor/, and Q/ is layers/quantization/.
"""

from __future__ import annotations

from pipeline.tensorfile import dtype_name
from stages.engines.checkpoint_view import CheckpointView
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
from stages.models.model import is_tied

# The families that the tests have run in it.
_RUN = """llama mistral mixtral qwen2 qwen3 qwen3_moe qwen3_next granite granitemoe gpt2 glm4_moe
    gpt_oss gemma3_text gemma4_text phi3 olmo3 smollm3 idefics3"""
# From models/: the families that give the quantization config to the embedding and the head.
_EMBEDDINGS = """apertus arcee deepseek_v[23] ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe gemma
    gemma[34]_text glm glm4 glm4_moe_lite gpt2 gpt_bigcode gpt_neox gptj granite granitemoeshared
    hunyuan_v1_* jais2 laguna llama llama4_text mimo_v2_flash minimax_m2 ministral3 mistral
    nemotron_h olmo olmo[23e] phi phi3 qwen[23] qwen[23]_moe qwen3_vl_text qwen3_vl_moe_text
    seed_oss smollm3 stablelm starcoder2"""
# Those that give it only to the head.
_HEADS = """afmoe falcon glm4_moe granitemoe granitemoehybrid kimi_linear lfm2 lfm2_moe
    longcat_flash mixtral nemotron olmo_hybrid qwen3_5_text qwen3_5_moe_text"""
# Those that give it to neither.
_FLOAT_HEADS = "bloom deepseek_v4 dory falcon_h1 gpt_oss mamba2 opt qwen3_next zamba2 zaya"
# Those that always use the embedding for the head.
_NO_HEADS = "cohere cohere2 cohere2_moe gemma2 gemma3n_text"
# Those whose head is built, and then given the embedding's weights.
TIED_HEADS = "gemma lfm2 lfm2_moe"
# The other families that it has.
_OTHERS = """aria cohere2_vision deepseek_v32 gemma3 gemma3n gemma4 glm4v glm4v_moe glm_moe_dsa
    internvl kimi_k25 lfm2_vl llama4 llava llava_next llava_onevision minicpm3 mistral3 paligemma
    qwen2_vl qwen2_5_vl qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe smolvlm"""
# Those whose float experts are stacked, and whose loader also takes them one by one.
_UNSTACKING = """granitemoe granitemoehybrid granitemoeshared llama4_text qwen3_5_moe_text
    qwen3_vl_moe_text gemma4_text"""

# The forms that it has kernels for.
_INTEGERS = "int?/group/float int?/channel/float int4z/group/float"
_FLOATS = f"{FP8_DYNAMIC} {FP8_STATIC} {FP8_BLOCKS}"
_EXPERTS = f"int?/group/float int4z/group/float {_FLOATS} {FP8_TENSOR} {W8A8} nvfp4/* mxfp4/*"

# Not Qwen's: a config's names for the main model's layer 0 would match its mtp.layers.0 too.
DRAFTERS = Known("source", FOLDERS, "drafter", families="deepseek_v3 deepseek_v32 glm4_moe")
_KNOWN = (
    Known("run", FOLDERS, "model", families=_RUN),
    Known(
        "source",
        FOLDERS,
        "model",
        families=f"{_EMBEDDINGS} {_HEADS} {_FLOAT_HEADS} {_NO_HEADS} {_OTHERS}",
    ),
    Known("run", f"{CT} gptq awq", LINEAR, forms=_INTEGERS),
    Known(
        "run",
        f"{CT} fp8 modelopt",
        LINEAR,
        forms=f"{_FLOATS} {FP8_TENSOR} {W8A8} nvfp4/*/static mxfp4/*",
    ),
    Known(
        "source",
        CT,
        LINEAR,
        forms="int8z/group/float int4z/channel/float float8/channel/static nvfp4/*/float",
    ),
    Known("run", f"{CT} gptq", "head", forms=_INTEGERS, families=f"{_EMBEDDINGS} {_HEADS}"),
    Known(
        "run",
        CT,
        "embedding",
        forms="int[248]/group/float int[248]/channel/float",
        families=_EMBEDDINGS,
    ),
    Known("source", f"{CT} fp8 modelopt", "kv", forms="FP8"),
    Known("run", FOLDERS, "expert", forms=_EXPERTS),
    Known("run", FOLDERS, "unstacked", forms=_EXPERTS, families=_UNSTACKING),
    Known("run", CT, "unstacked", forms="int[48]/group/float", families="gpt_oss"),
    *gpt_oss_as_published("run"),
    DRAFTERS,
)


def has_own_head(written: CheckpointView) -> bool:
    """Whether the checkpoint has a head that is not tied to its embedding."""
    return written.model.table.head is not None and not is_tied(written.store)


def _command(written: CheckpointView) -> str:
    layout = written.layout
    return "vllm serve DIR" + flags(
        tensor_parallel_size=layout.tp,
        pipeline_parallel_size=above_one(layout.pp),
        enable_expert_parallel=layout.moe_ep > 1,
        kv_cache_dtype="fp8" if written.has_kv_scales else None,
    )


FP8_EXPERTS = Limit(
    "refuses",
    "FP8 experts unless scales are static and per tensor, or dynamic and finer",
    "Use quant=fp8_dynamic.",
    source="Q/compressed_tensors/",
    formats=CT,
    kinds=EXPERTS,
    forms=f"{FP8_TENSOR} float8/channel/static",
)
_LIMITS = (
    FP8_EXPERTS,
    Limit(
        "refuses",
        "a packed embedding with zero points, or of other than 2, 4 or 8 bits",
        "Use quant.embedding=4.",
        source="Q/compressed_tensors/",
        kinds="embedding",
        forms="int?z/* int[3567]/*",
    ),
    Limit(
        "refuses",
        "a packed embedding that is tied to the head",
        "Untie it with quant.head=true.",
        source="vLLM's pull request 45535",
        kinds="embedding",
        whole=lambda written: is_tied(written.store),
    ),
    Limit(
        "refuses",
        "a packed embedding in this family",
        "Use quant.embedding=null.",
        source="models/",
        families=f"{_HEADS} {_FLOAT_HEADS} {_NO_HEADS}",
        kinds="embedding",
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
        "misreads",
        "a head of its own in this family, as it uses the embedding",
        "Keep the two tied.",
        source="models/",
        families=f"{_NO_HEADS} {TIED_HEADS}",
        whole=has_own_head,
    ),
    Limit(
        "refuses",
        "DBRX, since its release 0.35",
        "Serve it with vLLM 0.34, or use export=trtllm.",
        source="models/registry.py",
        families="dbrx",
    ),
    Limit(
        "refuses",
        "MXFP4 experts in a model that is not bfloat16",
        "Use dtype=bfloat16.",
        source="Q/mxfp4.py",
        formats="mxfp4",
        whole=lambda written: dtype_name(written.model.dtype) != "bfloat16",
    ),
    Limit(
        "may not load",
        "DeepSeek-V4 in another layout than it is published in",
        source="models/deepseek_v4/",
        families="deepseek_v4",
    ),
    Limit(
        "refuses",
        "integer experts with a scale for each channel, but on Marlin",
        "Use quant.group_size=auto.",
        source="Q/compressed_tensors/",
        kinds=EXPERTS,
        forms="int[23567]*/channel/float",
    ),
    Limit(
        "misreads",
        "Llama 4 in this format, whose rows of q and k it does not reorder",
        source="models/llama4.py",
        formats="gptq awq",
        families="llama4_text",
    ),
    Limit(
        "misreads",
        "Llama 4 with zero points, which it does not reorder with q and k",
        "Use quant.symmetric=true.",
        source="models/llama4.py",
        families="llama4_text",
        forms="int?z/*",
    ),
    Limit(
        "refuses",
        "GPTQ files of 2 or 3 bits",
        "Use quant.bits=4.",
        source="Q/auto_gptq.py",
        formats="gptq",
        forms="int[23]*",
    ),
    Limit(
        "refuses",
        "zero points in GPTQ files",
        "Use quant.symmetric=true.",
        source="Q/auto_gptq.py",
        formats="gptq",
        forms="int?z/*",
    ),
    Limit(
        "refuses",
        "desc_act",
        "Use quant.desc_act=false: columns are still solved in that order.",
        source="Q/auto_gptq.py",
        formats="gptq",
        layer=lambda call: call.shuffled,
    ),
    Limit(
        "refuses",
        "GPTQ groups other than 32, 64 and 128",
        "Use quant.group_size=auto.",
        source="Q/utils/marlin_utils.py",
        formats="gptq",
        forms="*/other/*",
    ),
    Limit(
        "refuses",
        "ModelOpt's W8A16",
        "Use export=compressed_tensors.",
        source="Q/modelopt.py",
        formats="modelopt",
        forms="int8/*",
    ),
    Limit(
        "misreads",
        "ModelOpt's per-tensor FP8 without input scales",
        "Use quant=fp8_static.",
        source="Q/modelopt.py",
        formats="modelopt",
        forms=FP8_TENSOR,
    ),
    Limit(
        "refuses",
        "ModelOpt's experts with a scale for each channel",
        "Use quant=fp8_static.",
        source="Q/modelopt.py",
        formats="modelopt",
        kinds=EXPERTS,
        forms=FP8_DYNAMIC,
    ),
    Limit(
        "refuses",
        "input scales under the name act_scale, which only 0.4 read",
        "Use export.act_scale=false.",
        source="Q/fp8.py",
        formats="fp8",
        whole=lambda written: any(name.endswith("act_scale") for name in written.tensors),
    ),
    Limit(
        "note",
        "computes garbage from negative scales on its opt-in Marlin path with INT8 inputs",
        "Keep that off.",
        source="vLLM's issue 48905",
        layer=lambda call: call.encoding.negative and call.encoding.grid.bits >= 4,
    ),
    Limit(
        "note",
        "rounds FP8 blocks again where it uses DeepGEMM, on Hopper and later",
        "VLLM_USE_DEEP_GEMM_E8M0=0 keeps them as they are.",
        source="Q/utils/fp8_utils.py",
        forms=FP8_BLOCKS,
        variable="VLLM_USE_DEEP_GEMM_E8M0=0",
    ),
    Limit(
        "note",
        "picks a kernel for W8A8 that Blackwell GPUs lack",
        "For those, use recipe=fp8.",
        source="kernels/linear/scaled_mm/cutlass.py",
        forms=W8A8,
    ),
    Limit(
        "note",
        "rounds MXFP4's activations to 4 bits on Blackwell, which this run's score leaves out",
        "For those GPUs, use quant.activations=true.",
        source="kernels/linear/mxfp4/flashinfer.py",
        formats=CT,
        forms="mxfp4/*/float",
    ),
)

VLLM = Engine(
    name="vllm",
    title="vLLM",
    versions="0.35",
    known=_KNOWN,
    limits=_LIMITS,
    command=_command,
)
