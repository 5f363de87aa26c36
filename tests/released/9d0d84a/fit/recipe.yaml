# What a budget chose. It gives the same weights without the search.
#   run recipe=recipe.yaml output=DIR
defaults:
- {override /export: null}
- _self_
engine: null
dtype: auto
parallel: {tp: null, pp: null, moe_tp: null, moe_ep: null, embedding: null}
evaluate: {path: ids.jsonl, samples: 4, seq_len: 32, column: null, separator: null, reference: null, max_kl: null}
device: auto
seed: 0
model: {path: source, revision: null, adapter: null, dequantize: false, trust_remote_code: false, architecture: null, gpu_arch: null}
data: {path: ids.jsonl, column: null, samples: 4, seq_len: 32, shuffle: true, separator: null, name: null, split: train, files: null,
  cache_dir: null}
quant:
  _target_: stages.Gptq
  exclude: []
  effort: best
  damping: 0.01
  without: []
  rotate: null
  bits: 6
  group_size: -1
  symmetric: true
  head: true
  embedding: null
  rules:
  - {match: model.layers.0.self_attn.qkv_proj, bits: 7, group_size: -1, symmetric: true}
  - {match: model.layers.0.self_attn.o_proj, bits: 6, group_size: 32, symmetric: true}
  - {match: model.layers.1.self_attn.o_proj, bits: 7, group_size: -1, symmetric: true}
  - {match: lm_head, bits: 6, group_size: 32, symmetric: true}
kv: {}
export: {_target_: stages.CompressedTensors, max_shard_gb: 5}
stages:
  load: {_target_: stages.Load, model: '${model}', dtype: '${dtype}'}
  calibrate:
    _target_: stages.Calibrate
    needs: [load]
    data: ${data}
  quantize:
    _target_: stages.Quantize
    needs: [calibrate]
    kv: ${kv}
    weights: ${quant}
  shard:
    _target_: stages.Shard
    needs: [quantize]
    format: ${export}
    parallel: ${parallel}
  export:
    _target_: stages.Export
    needs: [shard]
    format: ${export}
    engine: ${engine}
  evaluate:
    _target_: stages.Evaluate
    needs: [quantize]
    options: ${evaluate}
