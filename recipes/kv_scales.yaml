# kv_cache_scales.json for SGLang, by calibrating a float model.
#   run recipe=kv_scales model.path=MODEL parallel.tp=2
defaults:
  - base
  - override /kv: fp8
  - _self_

kv:
  per_rank: true

scales:
  name: kv_cache_scales.json  # The file's name.
  model_type: null  # The model type to record. null is the model's own type.

stages:
  shard: null
  export: null
  save:
    _target_: stages.SaveKvScales
    needs: [quantize]
    parallel: ${parallel}
    name: ${scales.name}
    model_type: ${scales.model_type}
