# MLX's groups with a float scale and offset, solved on calibration data. The embedding and the head are quantized too.
defaults: [_solvable, _self_]
_target_: stages.Mlx
effort: full
mode: affine  # affine, mxfp4 or nvfp4. mxfp4 and nvfp4 fix their own bits and group size.
bits: 4  # With quant=mlx: 2, 3, 4, 5, 6 or 8.
group_size: 64  # With quant=mlx: 32, 64 or 128.
rules: []  # Other bits or group_size for some layers, such as [{match: "*embed_tokens", bits: 6}].
rotate: null  # The same as quant.rotate with quant=gptq.
