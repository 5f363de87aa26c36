# FP8 weights and activations, for vLLM and SGLang. Needs no data.
#   run recipe=fp8 model.path=MODEL
defaults:
  - base
  - override /quant: fp8_dynamic
  - override /export: compressed_tensors
  - _self_
