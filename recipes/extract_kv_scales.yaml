# kv_cache_scales.json for SGLang, from an AMMO or ModelOpt export or from rank files.
#   run recipe=extract_kv_scales model.path=EXPORT
scales:
  load_format: auto  # safetensors, bin, pt or npz. auto tries them in that order.
  name: kv_cache_scales.json  # The file's name.
  tp: null  # The tensor-parallel size. If the source gives a size too, the two must match.
  model_type: null  # The model type to record. If the source gives a type too, the two must match.
  in_place: false  # Also write the file into the source's folder.

stages:
  extract:
    _target_: stages.ExtractKvScales
    path: ${model.path}
    revision: ${model.revision}
    scales: ${scales}
