"""A tiny Qwen3-VL-MoE, and a task that needs the picture: name the colour of the first of two."""

import io
import random
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.engines.programs.looking_agent import COLOURS, QUESTION, TOOLS, picture

_SPECIAL = [
    "<pad>",
    "<|im_end|>",
    "<|im_start|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
PATCHES = {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2}
PATCHES |= {"size": {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}}
_CALL = {"name": "look", "arguments": {}}
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool.function.name }} {% endfor %}<|im_end|>\n"
    "{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def compute_score(solution_str: str, ground_truth: str, **_: object) -> float:
    """veRL's reward function."""
    named = [colour for colour in COLOURS if colour in solution_str.lower()]
    return float(named == [ground_truth])


def png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def write_dataset(path: Path, rows: int) -> None:
    """The pictures come round again after 12 rows, as in a later epoch.

    They differ in size, since veRL 0.9.1 fails on a batch whose rows all have one length under multimodal RoPE.
    """
    records = []
    for index in range(rows):
        seed = index % 12
        colours = random.Random(seed).sample(list(COLOURS), 2)
        images = [picture(colour, seed + place) for place, colour in enumerate(colours)]
        records.append(_record(index, QUESTION, images, colours[0]))
    pandas.DataFrame(records).to_parquet(path)


def write_halves(path: Path, rows: int) -> None:
    """For a pretrained model: one picture a row, in two colours."""
    records = []
    for index in range(rows):
        colours = random.Random(index).sample(list(COLOURS), 2)
        halves = [np.asarray(picture(colour, index, side=56))[:, :28] for colour in colours]
        question = "What colour is the right half of this picture? Answer with one word."
        records.append(_record(index, question, [Image.fromarray(np.hstack(halves))], colours[1]))
    pandas.DataFrame(records).to_parquet(path)


def _record(index: int, question: str, images: list[Image.Image], answer: str) -> dict[str, object]:
    return {
        "data_source": "colours",
        "prompt": [{"role": "user", "content": "<image>" * len(images) + question}],
        "images": [{"bytes": png(image)} for image in images],
        "reward_model": {"style": "rule", "ground_truth": answer},
        "extra_info": {"index": index},
    }


def make_tokenizer() -> Any:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False)
    words = [*COLOURS, QUESTION, '{"name": "look", "arguments": {}}', "look", "system", "user", "assistant", "tool"]
    backend.train_from_iterator(words, trainer)
    backend.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<|im_end|>")
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def write_processor(folder: Path) -> Any:
    from transformers import Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor

    tokenizer = make_tokenizer()
    images, videos = Qwen2VLImageProcessor(**PATCHES), Qwen3VLVideoProcessor(**PATCHES)
    processor = Qwen3VLProcessor(images, tokenizer, videos, chat_template=TEMPLATE)
    processor.save_pretrained(folder)
    return processor


def write_model(folder: Path, steps: int = 120) -> None:
    """Taught the task and its tool, but with a wrong answer so often that rewards differ within a group."""
    processor = write_processor(folder)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(make_config(processor.tokenizer))
    rng = random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3, betas=(0.9, 0.95))
    for step in range(steps):
        texts, images = zip(*(_lesson(processor, rng) for _ in range(12)), strict=True)
        batch = processor(text=list(texts), images=list(images), padding=True, return_tensors="pt")
        ids = batch["input_ids"]
        is_learnt = (batch["attention_mask"] == 1) & (ids != processor.image_token_id)
        model(**batch, labels=ids.masked_fill(~is_learnt, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 6e-3 * min((step + 1) / 10, 1.1 - step / steps)
        optimizer.step()
        optimizer.zero_grad()
    model.to(torch.bfloat16).save_pretrained(folder)


def write_as_published(model: Path, folder: Path) -> None:
    """The engines read the experts from disk as Qwen publishes them, and transformers saves them transposed."""
    path = shutil.copytree(model, folder) / "model.safetensors"
    weights = load_file(path)
    save_file(
        {name: values.mT.contiguous() if ".experts." in name else values for name, values in weights.items()}, path
    )


def make_config(tokenizer: Any) -> Any:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    text = {"vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 512}
    text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    text |= {"rope_parameters": rope, "pad_token_id": 0, "eos_token_id": 1, "initializer_range": 0.05}
    tower = {"depth": 2, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "out_hidden_size": 64}
    tower |= {
        "patch_size": 4,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0, 1],
    }  # SGLang wants one a layer
    names = ("vision_start", "vision_end", "image", "video")
    ids = {f"{name}_token_id": _SPECIAL.index("<|vision_start|>") + place for place, name in enumerate(names)}
    return AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=tower, tie_word_embeddings=False, **ids)


def _lesson(processor: Any, rng: random.Random) -> tuple[str, list[Image.Image]]:
    colours = rng.sample(list(COLOURS), 2)
    images = [picture(colour, rng.randrange(999)) for colour in colours]
    answer = {"role": "assistant", "content": colours[0] if rng.random() < 0.7 else rng.choice(list(COLOURS))}
    question = {"type": "text", "text": QUESTION}
    if rng.random() < 0.5:
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "image"}, question]}, answer]
        return processor.apply_chat_template(messages), images
    messages = [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": "", "tool_calls": [{"function": _CALL}]},
        {"role": "tool", "content": [{"type": "image"}]},
        answer,
    ]
    return processor.apply_chat_template(messages, tools=TOOLS), images[:1]


if __name__ == "__main__":  # the processor needs torchvision, which only the engines' path has
    import sys

    write_model(Path(sys.argv[1]))
