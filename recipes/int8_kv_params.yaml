# Aphrodite's INT8 KV parameters, from a model or from the output of calibration_stats.
#   run recipe=int8_kv_params model.path=MODEL_OR_STATISTICS
defaults:
  - calibration_stats
  - _self_

kv_params:
  symmetric: false  # Write only scales, with no offsets.
  zero_offsets: false  # Write offsets of 0 beside symmetric scales, as Aphrodite needs.

stages:
  save:
    _target_: stages.SaveKvParameters
    tp: ${parallel.tp}
    symmetric: ${kv_params.symmetric}
    zero_offsets: ${kv_params.zero_offsets}
