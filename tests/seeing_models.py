"""Tiny vision models, each with a tokenizer, a chat template and a processor that take pictures."""

import copy
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from gguf_models import _GEMMA4, _SMALL, TOWERS, randomized
from PIL import Image
from support import VOCAB
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_SPECIALS = [
    "<pad>", "<s>", "</s>", "<image>", "<boi>", "<eoi>", "<video>", "<|video|>",
    "<fake_token_around_image>",
    "<end_of_utterance>", "<global-img>", "[IMG_BREAK]", "[IMG_END]", "<audio>",
]  # fmt: skip
_ID = {token: 256 + number for number, token in enumerate(_SPECIALS)}
SEEING_VOCAB = VOCAB + 29
_TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role }}: {% if message.content is string %}{{ "
    "message.content }}"
    "{% else %}{% for part in message.content %}{{ 'PLACE' if part.type == 'image' else "
    "part.text }}{% endfor %}"
    "{% endif %}</s>{% endfor %}"
)
_GEMMA4_TOWER = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 16, "patch_size": 8, "position_embedding_size": 64,
}  # fmt: skip
_GEMMA4_TEXT = _GEMMA4 | {
    "vocab_size_per_layer_input": SEEING_VOCAB,
    "use_bidirectional_attention": "vision",
}
SEEING = TOWERS | {"gemma4": (_GEMMA4_TEXT | {"pad_token_id": 0}, _GEMMA4_TOWER, {})}


def _processor(name):
    """What stands for a picture in a chat, the settings of the processor and of its image
    processor, and the ids.
    """
    if name.startswith("qwen"):
        sizes = {"patch_size": 8, "size": {"shortest_edge": 32**2, "longest_edge": 96**2}}
        ids = {
            "video_token_id": "<video>",
            "vision_start_token_id": "<boi>",
            "vision_end_token_id": "<eoi>",
        }
        return (
            "<boi><image><eoi>",
            {},
            {"image_processor_type": "Qwen2VLImageProcessor", **sizes},
            ids,
        )
    if name == "gemma3":
        images = {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 64, "width": 64},
        }
        return (
            "<boi>",
            {"image_seq_length": 16},
            images,
            {"boi_token_index": "<boi>", "eoi_token_index": "<eoi>"},
        )
    if name == "gemma4":
        images = {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 8,
            "max_soft_tokens": 70,
        }
        ids = {"boi_token_id": "<boi>", "eoi_token_id": "<eoi>", "video_token_id": "<|video|>"}
        return "<image>", {}, images, ids | {"audio_token_id": "<audio>"}
    if name == "mistral3":
        images = {
            "image_processor_type": "PixtralImageProcessor",
            "patch_size": 8,
            "size": {"longest_edge": 64},
        }
        return (
            "<image>",
            {"patch_size": 8, "spatial_merge_size": 2, "image_token": "<image>"},
            images,
            {},
        )
    sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
    return (
        "<image>",
        {"image_seq_len": 16},
        {"image_processor_type": "Idefics3ImageProcessor", **sizes},
        {},
    )


def seeing_model(name, folder=Path("model"), **text_changes):
    place, processor, images, tokens = _processor(name)
    text, vision, whole = copy.deepcopy(SEEING[name])
    text = (
        _SMALL
        | {"vocab_size": SEEING_VOCAB, "bos_token_id": _ID["<s>"], "eos_token_id": _ID["</s>"]}
        | text
    )
    text |= {"max_position_embeddings": 2048} | text_changes
    image_key = "image_token_index" if name in ("gemma3", "mistral3") else "image_token_id"
    whole |= {key: _ID[token] for key, token in (tokens | {image_key: "<image>"}).items()}
    config = transformers.AutoConfig.for_model(
        name, text_config=text, vision_config=vision, **whole
    )
    (
        model := randomized(transformers.AutoModelForImageTextToText.from_config(config))
    ).save_pretrained(folder)
    letters = {
        letter: number for number, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))
    }
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(_SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {
        "image_token": "<image>",
        "boi_token": "<boi>",
        "eoi_token": "<eoi>",
        "video_token": "<video>",
    }
    roles |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<audio>")
    files = {
        "tokenizer_config.json": {
            **{
                "tokenizer_class": "TokenizersBackend",
                "bos_token": "<s>",
                "eos_token": "</s>",
                "pad_token": "<pad>",
            },
            **{"extra_special_tokens": roles, "chat_template": _TEMPLATE.replace("PLACE", place)},
        },
        "processor_config.json": processor,
        "preprocessor_config.json": images
        | {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]},
    }
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return model.eval().requires_grad_(False)


def write_picture(path, seed=0, size=(80, 64)):
    blocks = np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(blocks).resize(size).save(path)
    return Path(path)


def chat_about(*pictures, answer="Blocks of many colors."):
    parts = [
        *({"type": "image", "path": str(picture)} for picture in pictures),
        {"type": "text", "text": "What is it?"},
    ]
    return [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]


def write_rows(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def write_chats(path="chats.jsonl", count=3):
    """The last has two pictures."""
    pictures = [
        write_picture(f"pictures/{number}.png", number, (80, 48 + 16 * (number % 3)))
        for number in range(count)
    ]
    chats = [*map(chat_about, pictures[:-1]), chat_about(pictures[-1], pictures[0])]
    return write_rows(path, [{"messages": chat} for chat in chats])


def logits_on(model, sample):
    """[tokens, vocabulary], by transformers' own forward pass."""
    with torch.no_grad():
        return model(**sample.pictures.inputs()).logits[0]
