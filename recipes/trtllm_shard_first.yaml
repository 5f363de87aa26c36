# Rank files with the numbers of TensorRT-LLM's own converters, which shard before they quantize.
#   run recipe=trtllm_shard_first model.path=MODEL parallel.tp=2 quant=w4a16 export.gpu_arch=sm80
defaults:
  - trtllm
  - _self_

stages:
  quantize:
    per_rank: ${parallel}
