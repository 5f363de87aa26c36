# Rank files for TensorRT-LLM's engine builder.
#   run recipe=trtllm model.path=MODEL parallel.tp=2 quant=w8a16 export.gpu_arch=sm90
defaults:
  - base
  - override /export: trtllm
  - _self_
