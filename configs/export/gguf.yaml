# model.gguf, for llama.cpp and Ollama. Holds floats, quant=gguf, and integer weights in groups of 32 or a multiple.
_target_: stages.GgufFile
