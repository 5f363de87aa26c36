"""The families that llama.cpp runs. Of those that fit a model or a file, the last is taken."""

from stages.formats.gguf.families import deepseek, gemma, gpt, hybrids, llama, qwen
from stages.formats.gguf.families.family import Family

FAMILIES: tuple[Family, ...] = tuple(
    each() for module in (llama, qwen, gemma, deepseek, gpt, hybrids) for each in module.FAMILIES
)
