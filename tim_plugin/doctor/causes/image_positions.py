"""One side's positions under multimodal RoPE are not those that the images' grids give."""

from tim_plugin.doctor.cause import Cause

NAME = "image_positions"
_FIXES = {
    "trainer": "Check the get_rope_index that veRL binds to the processor, and the version of transformers behind it.",
    "engine": "Check that this version of the engine supports the model's multimodal RoPE.",
}

CAUSE = Cause(NAME, image_fixes=_FIXES)
