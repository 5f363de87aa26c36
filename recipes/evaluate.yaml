# Perplexity, KL divergence and top-1 agreement of a finished checkpoint, ours or a peer's.
#   run recipe=evaluate model.path=CHECKPOINT
defaults:
  - base
  - _self_

evaluate:
  enabled: true

stages:
  shard: null
  export: null
