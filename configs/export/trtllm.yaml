# Rank files for trtllm-build (TensorRT-LLM up to 1.2 and 1.3.0rc20). An option left null takes its value from the source model or the source rank files.
_target_: stages.TrtLlm
gpu_arch: null  # Required for integer weights: sm75, sm80, sm86, sm87, sm89, sm90, sm120, sm121, or any.
logits_dtype: null  # float32, the default, or float16.
moe_renorm_mode: null  # 0 takes the router's softmax over all experts. 1 takes it over the chosen experts.
rotary_scaling: null  # RoPE scaling, such as {type: linear, factor: 2.0}.
dense_context_fmha: null  # TensorRT-LLM's option of the same name: true or false.
weight_only_plugin: null  # false stores plain INT8, for a build without the weight-only plugin.
