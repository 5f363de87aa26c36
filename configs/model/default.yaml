# A checkpoint in any format that quantkiln writes.
path: null  # A folder or a Hub id. null is a generated miniature DBRX.
revision: null  # A Hub branch, tag or commit.
trust_remote_code: false  # Let transformers run the model's own tokenizer or model code.
architecture: null  # {_target_: module.Class} declares a family of your own.
gpu_arch: null  # The GPU that integer rank files of another tool are laid out for.
