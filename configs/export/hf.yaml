# A float Hugging Face folder.
_target_: stages.HuggingFace
max_shard_gb: 5  # The largest file, in gigabytes. Every export but trtllm has this key.
