# TensorRT-LLM rank files with a calibrated INT8 KV cache, for DBRX or any other family.
#   run recipe=dbrx_int8kv model.path=databricks/dbrx-instruct parallel.tp=8
defaults:
  - trtllm
  - override /kv: int8
  - _self_
