# An AWQ folder, for vLLM and SGLang: 4 bits in groups, also with zero points.
defaults: [hf, _self_]
_target_: stages.AwqFolder
