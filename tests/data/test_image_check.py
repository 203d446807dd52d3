"""The comparison of a row's images, and their way into a capture."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.engines.programs.looking_agent import picture
from tim_plugin.data.capture import CaptureWriter
from tim_plugin.data.image_check import (
    EngineImages,
    EnginePrompt,
    RowImages,
    TrainerImages,
    compare_images,
    mrope_positions,
)
from tim_plugin.data.image_store import ImageStore
from tim_plugin.data.images import ImageId, from_base64, identify, open_image
from tim_plugin.data.passthrough import Audit
from tim_plugin.data.rollouts import Rollouts
from tim_plugin.doctor.readers import read_rows
from tim_plugin.hf.vision import mrope_merge

PAD = 9
A, B, C = ImageId("a", 32, 24), ImageId("b", 16, 16), ImageId("c", 32, 24)
GRIDS = [[1, 4, 6], [1, 4, 4]]
PROMPT = [1, *[PAD] * 6, 2, 3, *[PAD] * 4, 2]
IDS = np.array([*PROMPT, 5, 6])
POSITIONS = mrope_positions(IDS, PAD, GRIDS, 2)


def engine(images=(A, B), ids=PROMPT, grids=GRIDS, positions=POSITIONS[:, :-2]):
    return EngineImages(len(PROMPT), images, EnginePrompt.of(ids, PAD, grids, positions))


def trainer(images=(A, B), filled=10, grids=GRIDS, positions=POSITIONS):
    return TrainerImages(IDS, PAD, images, filled, grids, positions, 2)


FLAT = np.tile(np.arange(len(IDS)), (3, 1))
CASES = [
    (engine(), trainer([A]), "missing_image", "trainer", "the trainer lacks image 2"),
    (engine(), trainer([]), "missing_image", "trainer", "the trainer lacks image 1"),
    (engine(), trainer(filled=0), "missing_image", "trainer", "fill 0"),
    (engine([B]), trainer(), "missing_image", "engine", "the engine lacks image 1"),
    (engine([]), trainer(), "missing_image", "engine", "the engine lacks image 1"),
    (engine(), trainer([B, A]), "image_order", "trainer", "image 1 is the trainer's image 2"),
    (engine([B, A]), trainer(), "image_order", "engine", "image 1 is the trainer's image 2"),
    (engine(), trainer([A, ImageId("d", 8, 8)]), "image_size", "trainer", "image 2 is (16x16"),
    (engine([ImageId("d", 8, 8), B]), trainer(), "image_size", "engine", "image 1 is (8x8"),
    (engine(), trainer([C, B]), "wrong_image", "trainer", "image 1"),
    (engine(ids=[1, *PROMPT[3:]]), trainer(), "image_size", "engine", "image 1 took 4 tokens in the engine, and has 6"),
    (engine(), trainer(filled=12), "image_size", "trainer", "10 placeholder tokens"),
    (engine(grids=[[1, 6, 4], [1, 4, 4]]), trainer(), "image_size", "unknown", "image 1 has the grid [1, 6, 4]"),
    (engine(ids=[7, *PROMPT[1:]]), trainer(), "image_tokens", "engine", "encoded the text"),
    (engine(), trainer(positions=FLAT), "image_positions", "trainer", "token 2 has the position [2, 2, 2]"),
    (engine(positions=None), trainer(positions=FLAT), "image_positions", "trainer", "give [1, 1, 2]"),
    (engine(positions=FLAT[:, :-2]), trainer(), "image_positions", "engine", "the engine's positions"),
]


@pytest.mark.parametrize("call, own, kind, side, words", CASES)
def test_each_difference_is_named_with_its_side(call, own, kind, side, words):
    found = compare_images([call], own, given=[A, B])
    assert (found.kind, found.side) == (kind, side)
    assert words in found.what


def test_a_later_turn_may_add_images_and_an_earlier_one_is_checked_too():
    first = EngineImages(8, [A], EnginePrompt.of(PROMPT[:8], PAD, GRIDS[:1], POSITIONS[:, :8]))
    assert compare_images([first, engine()], trainer(), [A]) is None
    assert compare_images([first], trainer(), [A]) is None  # the row ends with a tool's result
    assert compare_images([first._replace(images=[C]), engine()], trainer(), [A]).kind == "wrong_image"


def test_two_sides_that_agree_are_no_finding_even_if_the_formula_does_not():
    assert compare_images([engine(positions=FLAT[:, :-2])], trainer(positions=FLAT)) is None


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "glm4v"])
def test_the_positions_are_those_of_transformers(family):
    config = transformers.AutoConfig.for_model(family)
    model_class = transformers.MODEL_MAPPING[type(config)]
    model = SimpleNamespace(config=config)
    model.get_vision_position_ids = model_class.get_vision_position_ids.__get__(model)
    ids = torch.from_numpy(IDS)[None]
    inputs = {"mm_token_type_ids": (ids == PAD).int(), "image_grid_thw": torch.tensor(GRIDS)}
    expected, _ = model_class.get_rope_index(model, ids, **inputs)
    assert mrope_positions(IDS, PAD, GRIDS, mrope_merge(config)).tolist() == expected[:, 0].tolist()


def test_a_digest_is_of_the_pixels_and_their_shape():
    image = picture("red", 0)
    changed = image.copy()
    changed.putpixel((3, 3), (0, 0, 0))
    assert identify(image) == identify(image.copy())
    assert identify(image).digest != identify(changed).digest
    assert identify(Image.new("RGB", (2, 8))).digest != identify(Image.new("RGB", (8, 2))).digest


def test_the_store_forgets_the_oldest_and_withholds_an_image_that_was_drawn_on():
    images = [picture("red", 3 * seed) for seed in range(3)]
    digests = [identify(image).digest for image in images]
    store = ImageStore(pixels=2 * 24 * 24)
    for digest, image in zip(digests, images, strict=True):
        store.add(digest, image)
    assert list(store.files(digests, 1e9)) == digests[1:]
    assert list(store.files(digests, 1)) == digests[1:2]
    images[1].putpixel((0, 0), (0, 0, 0))
    assert list(store.files(digests, 1e9)) == digests[2:]


@pytest.mark.parametrize("budget, whole", [(None, 8), (40_000, 4), (12_000, 0)])
def test_a_capture_holds_each_image_once_and_keeps_to_its_budget(tmp_path, budget, whole):
    store = ImageStore()
    audits = []
    for row in range(8):
        image = picture("blue", 3 * (row // 2), side=56)
        store.add(identify(image).digest, image)
        audits.append(Audit(None, [], images=RowImages([identify(image).digest])))
    values = -torch.ones(8, 2)
    ids = [torch.from_numpy(IDS)] * 8
    rollouts = Rollouts(list("abcdefgh"), ids, [len(PROMPT)] * 8, values < 0, values, values, values, audits, 0)
    rollouts.load_images = store.files
    writer = CaptureWriter(tmp_path, step_bytes=budget and budget + 4000)
    writer.write_rows(1, rollouts, values, list(range(8)))
    writer.wait()
    assert writer.path(1).stat().st_size <= (budget or np.inf)
    records = [json.loads(line) for line in writer.path(1).read_text().splitlines()]
    assert [record["format"] for record in records] == [2] * 8
    assert sum(len(record.get("image_data", ())) for record in records) == whole // 2
    rows = [row for row in read_rows(writer.path(1), []) if row.image_files]
    assert len(rows) == whole
    for row in rows:
        assert identify(open_image(from_base64(row.image_files[0]))).digest == row.images[0]


def test_a_batch_that_has_lost_a_row_s_pixels_is_the_trainer_s_fault():
    found = Audit(None, [], images=RowImages(["a"])).without_pixels().images.difference
    assert (found.kind, found.side) == ("missing_image", "trainer")
    assert Audit(None, []).without_pixels().images is None
