# llama.cpp's block types, solved on calibration data. The embedding and the head are quantized too.
defaults: [_solvable, _self_]
_target_: stages.Gguf
effort: full
type: Q4_K_M  # llama.cpp's name for a mix of block types: IQ2_XXS, IQ2_XS, IQ2_S, IQ2_M, Q2_K, IQ3_XXS, IQ3_XS, IQ3_S, IQ3_M, Q3_K_S, Q3_K_M, Q3_K_L, IQ4_XS, IQ4_NL, Q4_0, Q4_1, Q4_K_S, Q4_K_M, Q5_0, Q5_1, Q5_K_S, Q5_K_M, Q6_K or Q8_0.
rules: []  # Another block type for some tensors, such as [{match: "*ffn_down*", type: Q6_K}].
imatrix: null  # A llama.cpp importance matrix, as GGUF or .dat. The matrix then guides the rounding, and no model is run.
like: null  # A file to copy each tensor's type from: a GGUF file of this model, or a file for llama-quantize's --tensor-type-file. quant.rules overrides the copied types.
rotate: null  # The same as quant.rotate with quant=gptq.
