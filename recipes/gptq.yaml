# 4-bit weights, solved on calibration data, for vLLM and SGLang.
#   run recipe=gptq model.path=MODEL
defaults:
  - base
  - override /quant: gptq
  - override /export: gptq
  - _self_
