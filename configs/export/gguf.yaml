# model.gguf, for llama.cpp and Ollama. Holds floats, quant=gguf, and integer weights whose group size is a multiple of 32.
_target_: stages.GgufFile
max_shard_gb: 200  # With export=gguf, a file above this many gigabytes is split in llama.cpp's way. The default is the size that the Hub advises. null writes one file.
model_name: null  # The model's name in apps. The default is the name in the source's Hub id, followed by the name of any merged adapter.
like: null  # A float GGUF file of this model, made by llama.cpp's converter. The output copies that file's layout, so the model can be of any family.
vision: true  # Write a vision model's image encoder (its tower) as mmproj.gguf. true writes floats. Q8_0 is about half that size. false leaves the encoder out.
imatrix: false  # Also write imatrix.gguf, the float model's importance matrix, for llama-quantize. recipe=ladder turns this on.
drafter: true  # Write the model's layers for speculative decoding, if llama.cpp has a place for them.
