# Rank files in another tp, pp or expert layout, without the source model and without rounding again.
#   run recipe=reshard model.path=CHECKPOINT parallel.tp=4
defaults:
  - trtllm
  - _self_

stages:
  calibrate: null
  quantize: null
  shard: {needs: [load]}
  evaluate: {needs: [load]}
