# A ModelOpt folder, for TensorRT-LLM's PyTorch backend.
defaults: [hf, _self_]
_target_: stages.ModelOpt
