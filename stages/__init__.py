"""The stages, and the classes that their options name.

What this file exports is public; the rest is internal.
"""

from stages.calibrate import Calibrate
from stages.data.calibration import Data
from stages.data.evaluation import Evaluation
from stages.evaluate import Evaluate
from stages.export import Export
from stages.extract_kv_scales import ExtractKvScales
from stages.families.llama import Llama
from stages.fit import Fit, Fitted
from stages.formats.format import Format
from stages.formats.gguf.format import GgufFile
from stages.formats.gguf.scheme import Gguf
from stages.formats.hf.awq import AwqFolder
from stages.formats.hf.compressed_tensors import CompressedTensors
from stages.formats.hf.folder import HuggingFace
from stages.formats.hf.fp8 import Fp8Folder
from stages.formats.hf.gptq import GptqFolder
from stages.formats.hf.modelopt import ModelOpt
from stages.formats.hf.mxfp4 import Mxfp4Folder
from stages.formats.mlx.format import MlxFolder
from stages.formats.mlx.scheme import Mlx
from stages.formats.trtllm.format import TrtLlm
from stages.load import Checkpoint, Load
from stages.models.architecture import Architecture, Stored
from stages.models.family import Family
from stages.models.model import change_model, settings_of
from stages.models.provenance import record_step
from stages.models.sharding import Parallel
from stages.models.spec import Spec
from stages.observer import Observer
from stages.passes.layer_pass import Pass
from stages.quantize import Quantize
from stages.redrafter import AddDrafter, LoadDrafter
from stages.rotate import Rotate
from stages.save_kv_parameters import SaveKvParameters
from stages.save_kv_scales import SaveKvScales
from stages.save_statistics import SaveStatistics
from stages.schemes.activations import W8A8, Fp8, Mxfp4, Nvfp4
from stages.schemes.integers import Gptq, WeightOnly
from stages.schemes.kv_cache import KvCache
from stages.schemes.scheme import Scheme
from stages.shard import Shard
from stages.smooth import Smooth
from stages.targets.gguf_layout import GgufLayout
from stages.targets.mlx_layout import MlxLayout

__all__ = [
    "W8A8", "AddDrafter", "Architecture", "AwqFolder", "Calibrate", "Checkpoint",
    "CompressedTensors", "Data", "Evaluate", "Evaluation", "Export", "ExtractKvScales", "Family",
    "Fit", "Fitted", "Format", "Fp8", "Fp8Folder", "Gguf", "GgufFile", "GgufLayout", "Gptq",
    "GptqFolder", "HuggingFace", "KvCache", "Llama", "Load", "LoadDrafter", "Mlx", "MlxFolder",
    "MlxLayout", "ModelOpt", "Mxfp4", "Mxfp4Folder", "Nvfp4", "Observer", "Parallel", "Pass",
    "Quantize", "Rotate", "SaveKvParameters", "SaveKvScales", "SaveStatistics", "Scheme", "Shard",
    "Smooth", "Spec", "Stored", "TrtLlm", "WeightOnly", "change_model", "record_step",
    "settings_of",
]  # fmt: skip
