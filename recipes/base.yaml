# The graph that the other recipes inherit. By itself, it writes float rank files.
#   run recipe=base model.path=MODEL
stages:
  load:      {_target_: stages.Load, model: "${model}", dtype: "${dtype}", like: "${oc.select:export.like,null}"}
  calibrate: {_target_: stages.Calibrate, needs: [load], data: "${data}"}
  quantize:  {_target_: stages.Quantize, needs: [calibrate], weights: "${quant}", kv: "${kv}"}
  shard:     {_target_: stages.Shard, needs: [quantize], format: "${export}", parallel: "${parallel}"}
  export:    {_target_: stages.Export, needs: [shard], format: "${export}", engine: "${engine}"}
  evaluate:  {_target_: stages.Evaluate, needs: [quantize], options: "${evaluate}"}
