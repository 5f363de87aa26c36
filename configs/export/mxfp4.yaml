# gpt-oss as it is published, for vLLM, SGLang and transformers: its experts as MXFP4, and all else float.
defaults: [hf, _self_]
_target_: stages.Mxfp4Folder
