# Smoothed INT8 weights and activations, for vLLM and SGLang.
#   run recipe=w8a8 model.path=MODEL
defaults:
  - smooth
  - override /quant: w8a8
  - override /export: compressed_tensors
  - _self_
