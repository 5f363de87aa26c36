# A compressed-tensors folder, for vLLM, SGLang and transformers. Holds every scheme.
defaults: [hf, _self_]
_target_: stages.CompressedTensors
