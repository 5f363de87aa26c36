# A quantized checkpoint in another format, without rounding it again.
#   run recipe=convert model.path=CHECKPOINT export=gptq
defaults:
  - base
  - override /export: compressed_tensors
  - _self_
