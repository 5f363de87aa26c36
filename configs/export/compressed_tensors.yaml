# A compressed-tensors folder, for vLLM, SGLang and transformers. Holds every scheme except gguf and mlx.
defaults: [hf, _self_]
_target_: stages.CompressedTensors
