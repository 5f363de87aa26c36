# kv_cache_scales.json for SGLang, from an AMMO or ModelOpt export or from rank files.
#   run recipe=extract_kv_scales model.path=EXPORT
scales:
  load_format: auto  # safetensors, bin, pt or npz. auto tries them in that order.
  name: kv_cache_scales.json  # The file's name.
  tp: null  # Supplies or checks the tensor-parallel size.
  model_type: null  # Supplies or checks the type to record.
  in_place: false  # Also add the file to the export's own folder.

stages:
  extract:
    _target_: stages.ExtractKvScales
    path: ${model.path}
    revision: ${model.revision}
    scales: ${scales}
