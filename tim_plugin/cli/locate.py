"""Name the first module whose output differs between two models."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from tim_plugin import Trajectory, generate, locate
from tim_plugin.cli.probe import load_prompts
from tim_plugin.data.images import as_base64, as_png
from tim_plugin.doctor.readers import read_rows
from tim_plugin.doctor.report.terminal import printable
from tim_plugin.doctor.rescore.models import load_pixels
from tim_plugin.errors import TimError
from tim_plugin.hf.loading import load_model
from tim_plugin.hf.types import Model
from tim_plugin.hf.vision import count_placeholders, image_token_id
from tim_plugin.log import logger

_TYPES = ("auto", "bfloat16", "float16", "float32")
_SIDE = 224  # of the image that is made up where the rows have none


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("engine", metavar="ENGINE", help="a Hugging Face model or a checkpoint of veRL, as the engine holds it")
    add("trainer", metavar="TRAINER", nargs="?", help="the same, as the trainer holds it (default: ENGINE)")
    add("--engine-dtype", choices=_TYPES, default="auto", help="default: the checkpoint's")
    add("--trainer-dtype", choices=_TYPES, default="auto", help="default: the checkpoint's")
    tokens = parser.add_mutually_exclusive_group().add_argument
    tokens("--capture", metavar="FILE", type=Path, help="take the tokens from this capture, and sample none")
    tokens("--prompts", metavar="FILE", type=Path, help="one prompt a line, as text or as JSON Lines")
    add("--sequences", type=int, default=8, help="how many rows to sample or read (default: 8)")
    add("--max-new-tokens", type=int, default=32, help="the longest completion (default: 32)")
    add("--json", action="store_true", help="print JSON in place of the picture")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="default: %(default)s")
    add("--trust-remote-code", action="store_true", help="run the code in the model's repository")


def run(args: argparse.Namespace) -> int:
    """Returns 0 when only rounding differs, and 1 with a module. Unusable input raises `TimError`."""
    if min(args.sequences, args.max_new_tokens) < 1:
        raise TimError("--sequences and --max-new-tokens must be at least 1")
    if args.capture:
        rows = list(islice(read_rows(args.capture, []), args.sequences))
    else:
        rows = []
    trusted = args.trust_remote_code
    engine = load_model(args.engine, args.engine_dtype, args.device, trusted, with_tower=True)
    trainer = load_model(args.trainer or args.engine, args.trainer_dtype, args.device, trusted, with_tower=True)
    trajectories = [Trajectory(row.token_ids.tolist(), row.mask.tolist(), row.rollout.tolist()) for row in rows]
    if not args.capture:
        prompts = load_prompts(args.engine, args.prompts, args.sequences, trusted)
        trajectories = generate(engine, prompts, args.max_new_tokens)
    images: list[Mapping[str, torch.Tensor] | None] = [None] * len(trajectories)
    if image_token_id(engine.config) and trajectories:
        if pixels := load_pixels(args.engine, trusted):
            images[: len(rows)] = [pixels.of_row(row) if row.image_files else None for row in rows]
            if not any(images):
                images[0] = noise = pixels.of_files([(_noise_image(),)], {})
                trajectories[0] = _after_image(engine, trajectories[0], noise)
        else:
            logger.warning("%s has no image processor that loads, so its vision tower is not compared.", args.engine)
    found = locate(engine, trainer, trajectories, images)
    print(json.dumps(asdict(found), indent=2) if args.json else printable(str(found)))
    return 0 if found.module is None else 1


def _noise_image() -> str:
    from PIL import Image

    noise = np.random.default_rng(0).integers(0, 256, (_SIDE, _SIDE, 3), np.uint8)
    return as_base64(as_png(Image.fromarray(noise)))


def _after_image(model: Model, row: Trajectory, pixels: Mapping[str, torch.Tensor]) -> Trajectory:
    """Returns the row with an image's placeholders before it, and without those of any image that a capture lacks."""
    image_id = image_token_id(model.config) or 0
    count = count_placeholders(model, pixels)
    kept = [index for index, token in enumerate(row.token_ids) if token != image_id]
    return Trajectory(
        [image_id] * count + [row.token_ids[index] for index in kept],
        [0] * count + [row.mask[index] for index in kept],
        [0.0] * count + [row.rollout_log_probs[index] for index in kept],
    )
