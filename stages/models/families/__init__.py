"""The families that are built in."""

from stages.models.architecture import Architecture
from stages.models.families.dbrx import Dbrx
from stages.models.families.gpt2 import Gpt2
from stages.models.families.granite import Granite, GraniteMoe
from stages.models.families.llama import Llama
from stages.models.families.mistral import Mistral, Mixtral
from stages.models.families.qwen import Qwen2, Qwen3

FAMILIES: tuple[type[Architecture], ...] = (Dbrx, Gpt2, Granite, GraniteMoe, Llama, Mistral, Mixtral, Qwen2, Qwen3)
