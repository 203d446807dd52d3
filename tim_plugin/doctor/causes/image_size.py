"""The two sides have an image at different sizes."""

from tim_plugin.doctor.cause import Cause

NAME = "image_size"
_FIXES = {
    "trainer": (
        "Return the images that were sent to the engine, unresized, in AgentLoopOutput.multi_modal_data, with the "
        "same mm_processor_kwargs."
    ),
    "engine": (
        "Send the engine the images that the prompt was encoded with. Set min_pixels and max_pixels in the "
        "checkpoint's processor, which both sides read, and not in engine_kwargs."
    ),
}

CAUSE = Cause(NAME, image_fixes=_FIXES)
