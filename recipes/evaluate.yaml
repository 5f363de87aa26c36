# Perplexity, KL divergence and top-1 agreement of a finished checkpoint, ours or a peer's.
#   run recipe=evaluate model.path=CHECKPOINT evaluate.path=TEXT
defaults:
  - base
  - _self_

stages:
  shard: null
  export: null
