# A GPTQ folder, for vLLM, SGLang and Aphrodite.
defaults: [hf, _self_]
_target_: stages.GptqFolder
zero_points: v1  # v1 stores each zero point minus one. v2 stores each zero point unchanged.
