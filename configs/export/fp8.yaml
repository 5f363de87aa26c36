# An FP8 folder with scales per tensor or per block, for vLLM and SGLang.
defaults: [hf, _self_]
_target_: stages.Fp8Folder
act_scale: false  # Store the input scales under the name act_scale, which vLLM 0.4.2 expects.
