# One GGUF file, solved on calibration data, for llama.cpp and Ollama.
#   run recipe=gguf model.path=MODEL
defaults:
  - base
  - override /quant: gguf
  - override /export: gguf
  - _self_
