# A float Hugging Face folder.
_target_: stages.HuggingFace
max_shard_gb: 5  # The maximum size of a file, in gigabytes. Every export except trtllm has this key.
