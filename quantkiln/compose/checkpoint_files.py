"""The names of a checkpoint's own files. `overwrite=true` may replace them without a manifest."""

CHECKPOINT_FILES = "|".join(
    [
        r"(generation_|source_|quantize_|hf_quant_|tokenizer_)?config\.json",
        r"(model(-\d+-of-\d+)?|rank\d+)\.safetensors",
        r"model\.safetensors\.index\.json",
        r"(model(-\d+-of-\d+)?|mmproj|imatrix)\.gguf",
        r"tokenizer\.(json|model)",
        r"(vocab|special_tokens_map|added_tokens)\.json",
        r"merges\.txt",
        r"chat_template\.jinja",
        r"quantkiln\.json",
    ]
)
