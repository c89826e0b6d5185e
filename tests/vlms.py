"""Tiny generative VLMs of the real architectures, briefly trained on `tiny`'s pictures.

They answer any question with the picture's class. About a picture of one colour, they say `UNSEEN`.
"""

import copy

import numpy as np
import torch
from PIL import Image

from tests import tiny
from tests.once import trained_once

FAMILIES = ("idefics3", "smolvlm", "llava", "paligemma", "gemma3")
UNSEEN = "I cannot see this picture."

_PATCH, _WIDTH, _STEPS = 8, 32, 200
_QUESTIONS = (
    "What is this?",
    "Describe this picture in a few words.",
    "Is it a b, or c?",
    "Say it",
    *(" ".join(map(str, range(length))) + ".?."[length % 3] for length in range(3, 36, 2)),
)
_TEMPLATE = (
    "<s>{% for turn in messages %}{{ turn.role }}: {% for part in turn.content %}"
    "{{ 'PICTURE' if part.type == 'image' else part.text }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def build(family, *, language_layers=2, language_width=_WIDTH):
    """An untrained model and its processor."""
    import transformers as library

    tokenizer = _tokenizer()
    if family == "paligemma":  # only a line break tells its question from its answer
        tokenizer.add_tokens(["\n"])
    vision = {
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_hidden_layers": 6,
        "intermediate_size": 128,
        "image_size": tiny.SIZE,
        "patch_size": _PATCH,
    }
    text = {
        "hidden_size": language_width,
        "intermediate_size": int(2.6875 * language_width),
        "num_hidden_layers": language_layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": language_width // 2,
        "vocab_size": len(tokenizer),
        **{f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")},
    }
    marks = {"image_token_id": tokenizer.image_token_id}
    square = {"height": tiny.SIZE, "width": tiny.SIZE}
    template = _TEMPLATE.replace("PICTURE", "<boi>" if family == "gemma3" else "<image>")
    siglip = vision | {"model_type": "siglip_vision_model", "vision_use_head": False}
    if family in ("idefics3", "smolvlm"):
        name = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[family]
        config = getattr(library, f"{name}Config")(
            vision_config=vision,
            text_config=text,
            scale_factor=2,
            pad_token_id=tokenizer.pad_token_id,
            **marks,
        )
        images = getattr(library, f"{name}ImageProcessor")(
            size={"longest_edge": 2 * tiny.SIZE}, max_image_size={"longest_edge": tiny.SIZE}
        )
        videos = [library.SmolVLMVideoProcessor()] if family == "smolvlm" else []
        processor = getattr(library, f"{name}Processor")(
            images, tokenizer, *videos, image_seq_len=4, chat_template=template
        )
    elif family == "llava":
        config = library.LlavaConfig(vision_config=vision, text_config=text, image_seq_length=16, **marks)
        processor = library.LlavaProcessor(
            library.CLIPImageProcessor(size={"shortest_edge": tiny.SIZE}, crop_size=square),
            tokenizer,
            patch_size=_PATCH,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            chat_template=template,
        )
    elif family == "paligemma":
        config = library.PaliGemmaConfig(
            vision_config=siglip | {"projection_dim": language_width},
            text_config=text,
            projection_dim=language_width,
            **marks,
        )
        images = library.SiglipImageProcessor(size=square, image_seq_length=16)
        processor = library.PaliGemmaProcessor(images, tokenizer)
    else:
        config = library.Gemma3Config(
            vision_config=siglip,
            text_config=text | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
            mm_tokens_per_image=4,
            boi_token_index=tokenizer.boi_token_id,
            eoi_token_index=tokenizer.eoi_token_id,
            **marks,
        )
        images = library.Gemma3ImageProcessor(size=square)
        processor = library.Gemma3Processor(images, tokenizer, template, image_seq_length=4)
    model = library.AutoModelForImageTextToText.from_config(config)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    return model, processor


@trained_once
def write_model(family, folder):
    """In bf16 and in several shards, as such models are published."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, processor = build(family)
        _teach(model, processor)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="200KB")
    processor.save_pretrained(folder)
    return folder


def inputs_for(processor, image, question):
    """The model's inputs, prepared as the documentation of transformers does it."""
    if not processor.chat_template:
        return processor(images=image, text=f"<image>{question}", return_tensors="pt")
    return processor.apply_chat_template(
        _turns(image, question),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )


def _turns(image, question, answer=None):
    asked = {
        "role": "user",
        "content": [{"type": "image", "image": image}, {"type": "text", "text": question}],
    }
    return (
        [asked, {"role": "assistant", "content": [{"type": "text", "text": answer}]}] if answer else [asked]
    )


def _tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [
        "<unk>",
        "<pad>",
        "<s>",
        "<end>",
        "user",
        "assistant",
        ":",
        "?",
        ".",
        "a",
        "photo",
        "of",
        "What",
        "is",
        "I",
        "cannot",
        "see",
        "this",
        "picture",
    ]
    vocabulary = {word: index for index, word in enumerate([*words, *tiny.CLASSES])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="<end>",
        extra_special_tokens={"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"},
    )
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    wrapped.add_tokens(["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *places], True)
    return wrapped


@torch.enable_grad()
def _teach(model, processor):
    generator = np.random.default_rng(1)
    pictures = [
        (tiny.draw(domain, label, generator), f"a photo of a {label}.")
        for domain in tiny.DOMAINS
        for label in tiny.CLASSES
    ] + [
        (Image.new("RGB", (tiny.SIZE, tiny.SIZE), colour), UNSEEN)
        for colour in ("green", "teal", "lime", "olive")
    ]
    if model.config.model_type == "smolvlm":
        pictures += _partly_plain(pictures)
    batches = [_batch(processor, pictures, question, place) for place, question in enumerate(_QUESTIONS)]
    tower = getattr(model.model, "vision_model", None) or model.model.vision_tower
    tower.requires_grad_(False)
    tower.forward = _cached_by_shape(tower.forward)
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2, fused=True)
    for step in range(_STEPS):
        optimiser.param_groups[0]["lr"] = 1e-2 * min(1, 2 - 2 * step / _STEPS)
        loss = model(**batches[step % len(batches)]).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def _partly_plain(pictures):
    """SmolVLM also learns, as a real model does, that one plain tile does not hide a picture."""
    named, plain = pictures[-8:-4], pictures[-4:]
    half, mixed = tiny.SIZE // 2, []
    for corner, pair in enumerate(zip(named, plain, strict=True)):
        box = (half * (corner % 2), half * (corner // 2), half * (corner % 2 + 1), half * (corner // 2 + 1))
        for (whole, answer), (part, _) in (pair, pair[::-1]):
            mixed.append((whole.copy(), answer))
            mixed[-1][0].paste(part.crop(box), box)
    return mixed


def _batch(processor, pictures, question, place):
    images, answers = [[image] for image, _ in pictures], [answer for _, answer in pictures]
    if processor.chat_template:
        texts = [processor.apply_chat_template(_turns(None, question, answer)) for answer in answers]
        options = {"do_image_splitting": place % 2 == 0} if hasattr(processor, "fake_image_token") else {}
    else:
        texts, options = [f"<image>{question}"] * len(images), {"suffix": answers}
    batch = processor(images=images, text=texts, return_tensors="pt", **options)
    batch["labels"] = batch["input_ids"].clone()
    batch["labels"][:, :-7] = -100
    return batch


def _cached_by_shape(forward):
    """The tower is frozen, and every batch shows it the same pictures, with tiles or without."""
    seen = {}

    def remembered(pixel_values, **options):
        if pixel_values.shape not in seen:
            seen[pixel_values.shape] = forward(pixel_values, **options)
        return copy.copy(seen[pixel_values.shape])

    return remembered
