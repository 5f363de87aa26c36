# A checkpoint in any format that quantkiln writes.
path: null  # A folder or a Hub id. null is a generated miniature DBRX.
revision: null  # A Hub branch, tag or commit.
adapter: null  # A PEFT LoRA folder or Hub id, merged as the weights are read.
dequantize: false  # Dequantize a quantized source to floats, so that it can be quantized again.
trust_remote_code: false  # Let transformers run the model's own tokenizer or model code.
family: null  # {_target_: module.Class} adds a family of your own, with its layouts for GGUF and MLX.
architecture: null  # {_target_: module.Class} declares the roles of a family's tensors, for rank files.
gpu_arch: null  # If the source is integer rank files from another tool, the GPU that those files are laid out for.
