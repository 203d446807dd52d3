"""The doctor, the probe and `locate` on a model with a vision tower and multimodal RoPE."""

import copy
import shutil

import pytest
import torch
from transformers import AutoModelForImageTextToText
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.doctor.records import save
from tests.engines import tiny_vlm
from tests.engines.programs.looking_agent import picture
from tim_plugin import Trajectory, locate
from tim_plugin.cli import main
from tim_plugin.data.images import as_base64, as_png, identify

PROCESSOR = Qwen2VLImageProcessorPil(**tiny_vlm.PATCHES)
SAMPLED = 24


@pytest.fixture(scope="module")
def model():
    config = tiny_vlm.make_config(tiny_vlm.make_tokenizer())
    config.text_config.mlp_only_layers = [0, 1]  # near-ties between experts would blur a small sample
    config.vision_config.initializer_range = config.text_config.initializer_range = 0.1
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config).eval()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vlm")
    for part in (model, PROCESSOR, tiny_vlm.make_tokenizer()):
        part.save_pretrained(folder)
    return folder


@torch.no_grad()
def scores(model, ids, images):
    inputs = {"mm_token_type_ids": (ids == model.config.image_token_id).int()[None]}
    inputs = inputs | dict(PROCESSOR(images=images, return_tensors="pt")) if images else {}
    return [None, *model(ids[None], **inputs).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()]


def records(model, engine=list, trainer=list, count=6):
    """Each side is given what its function makes of a row's two images."""
    generator = torch.Generator().manual_seed(0)
    rows = []
    for index in range(count):
        images = [picture("red", index), picture("blue", index)]
        tokens = int(PROCESSOR(images=images[:1], return_tensors="pt")["image_grid_thw"].prod()) // 4
        prompt = [3, *[model.config.image_token_id] * tokens, 4] * 2
        ids = torch.cat([torch.tensor(prompt), torch.randint(10, 200, (SAMPLED,), generator=generator)])
        files = {identify(image).digest: as_base64(as_png(image)) for image in images}
        row = {"format": 2, "token_ids": ids.tolist(), "mask": [0] * len(prompt) + [1] * SAMPLED}
        row |= {"rollout_log_probs": scores(model, ids, engine(images))}
        row |= {"trainer_log_probs": scores(model, ids, trainer(images))}
        rows.append(row | {"images": list(files), "image_data": files})
    return rows


def without(rows, *keys):
    return [{key: value for key, value in row.items() if key not in keys} for row in rows]


def answers(result):
    return [(finding["cause"], finding["side"]) for finding in result["findings"]]


def swapped(images):
    return images[::-1]


@pytest.mark.parametrize(
    "faults, expected",
    [
        ({}, []),
        ({"trainer": lambda images: []}, [("missing_image", "trainer")]),
        ({"engine": swapped}, [("image_order", "engine")]),
    ],
)
def test_rows_are_rescored_with_their_images(tim, tmp_path, model, folder, faults, expected):
    result = tim("doctor", save(tmp_path / "capture", records(model, **faults)), "--model", folder)[1]
    assert answers(result) == expected
    assert any(note.startswith("Rescored") for note in result["notes"])
    assert "could not be rescored" not in result["verdict"]


def test_rows_that_lack_their_images_are_named_and_blame_no_side(tim, tmp_path, model, folder):
    rows = without(records(model, engine=swapped), "image_data")
    result = tim("doctor", save(tmp_path / "capture", rows), "--model", folder)[1]
    assert answers(result) == [("unknown", "unknown")]
    assert "6 rows, which could not be rescored" in result["verdict"]
    assert ", line " in result["verdict"]


def test_the_rows_that_have_their_images_are_rescored_beside_those_that_do_not(tim, tmp_path, model, folder):
    rows = records(model)
    rows[4:] = without(rows[4:], "image_data")
    result = tim("doctor", save(tmp_path / "capture", rows), "--model", folder)[1]
    assert answers(result) == []
    assert any("in 4 rows" in note for note in result["notes"])
    assert "line 5" in result["verdict"]
    assert "line 6" in result["verdict"]


def test_the_model_does_not_stand_in_for_the_trainer_without_the_images(tim, tmp_path, model, folder):
    rows = without(records(model, count=2), "image_data", "trainer_log_probs")
    code, error = tim("doctor", save(tmp_path / "capture", rows), "--model", folder)
    assert code == 2
    assert "lacks the images" in error


def test_a_recorded_difference_is_a_proof_that_names_its_row(tim, tmp_path, model):
    rows = records(model, count=3)
    rows[1] = records(model, trainer=swapped, count=2)[1]
    rows[1]["image_difference"] = {"kind": "image_order", "side": "trainer", "what": "two are swapped"}
    (finding,) = tim("doctor", save(tmp_path / "capture", rows))[1]["findings"]
    assert (finding["cause"], finding["side"], finding["basis"]) == ("image_order", "trainer", "proof")
    assert "line 2, two are swapped" in finding["evidence"]


def test_a_damaged_image_is_refused_with_its_line(tim, tmp_path, model, folder):
    rows = records(model, count=2)
    rows[1]["image_data"] = {digest: file[:200] for digest, file in rows[1]["image_data"].items()}
    code, error = tim("doctor", save(tmp_path / "capture", rows), "--model", folder)
    assert code == 2
    assert "line 2: an image in image_data cannot be used" in error


@pytest.mark.parametrize(
    "module",
    [None, "visual.blocks.1.mlp.linear_fc1", "visual.merger.linear_fc2", "language_model.layers.1.mlp.up_proj"],
)
def test_locate_covers_the_tower_and_the_projector(model, module):
    engine = copy.deepcopy(model).bfloat16()
    if module:
        engine.model.get_submodule(module).weight.data.mul_(1.2)
    (row,) = records(model, count=1)
    trajectory = Trajectory(row["token_ids"], row["mask"], [value or 0.0 for value in row["rollout_log_probs"]])
    pixels = PROCESSOR(images=[picture("red", 0), picture("blue", 0)], return_tensors="pt")
    found = locate(engine, model, [trajectory], [pixels])
    assert found.module == (module and f"model.{module}")
    assert {"vision layer 0", "vision projector", "layer 1"} <= found.layers.keys()


def test_the_command_makes_up_an_image_to_compare_the_towers_on(tim, tmp_path, model, folder):
    changed = copy.deepcopy(model)
    changed.model.visual.merger.linear_fc1.weight.data.mul_(1.2)
    changed.save_pretrained(shutil.copytree(folder, tmp_path / "changed"))
    code, result = tim("locate", folder, tmp_path / "changed", "--sequences=1", "--max-new-tokens=2")
    assert (code, result["module"]) == (1, "model.visual.merger.linear_fc1")


def test_the_probe_loads_the_checkpoint(folder, capsys):
    assert main(["probe", str(folder), "--sequences=2", "--max-new-tokens=4"]) == 0
    assert "FP32 head" in capsys.readouterr().out


def test_rounding_in_the_patches_that_are_not_compared_gives_no_module(model):
    pixels = PROCESSOR(images=[picture("red", 0, side=64)] * 5, return_tensors="pt")
    ids = [3, *[model.config.image_token_id] * 64, 4] * 5 + list(range(20, 28))
    trajectory = Trajectory(ids, [0] * (len(ids) - 8) + [1] * 8, [0.0] * len(ids))
    assert locate(copy.deepcopy(model).bfloat16(), model, [trajectory], [pixels]).module is None
