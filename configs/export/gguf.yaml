# model.gguf, for llama.cpp and Ollama. Holds floats, quant=gguf, and integer weights in groups of 32 or a multiple.
_target_: stages.GgufFile
max_shard_gb: 200  # With export=gguf, a larger file is split as llama.cpp does it. The Hub advises this size. null writes one file.
model_name: null  # What apps call the model. By default, the name in the source's Hub id, and that of a merged adapter.
like: null  # A float GGUF file that llama.cpp's converter made of this model. The output gets its layout, so any family will do.
vision: true  # Write a vision model's tower as mmproj.gguf: true in floats, Q8_0 at about half their size, or false.
imatrix: false  # Also write imatrix.gguf, the importance matrix of the float model that llama-quantize takes. recipe=ladder does.
drafter: true  # Write the layers that draft further tokens, where llama.cpp has a place for them.
