# FP8 KV-cache scales. In rank files the scales cover Q too.
defaults: [int8, _self_]
dtype: fp8
