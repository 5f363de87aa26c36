# An AWQ folder, for vLLM and SGLang: 4 bits in groups, with or without zero points.
defaults: [hf, _self_]
_target_: stages.AwqFolder
