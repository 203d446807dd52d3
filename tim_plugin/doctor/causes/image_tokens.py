"""The tokens that stand for the images, or those around them, differ between the two sides."""

from tim_plugin.doctor.cause import Cause

NAME = "image_tokens"
_FIXES = {
    "trainer": (
        "Give the trainer an image for each run of placeholder tokens. Do not truncate a row within an image, and "
        "keep the policy from sampling the placeholder."
    ),
    "engine": (
        "Have the engine and the agent loop use the same processor. SGLang encodes the text around an image again, "
        "unless it is 0.5.14 or later and tim.repair is on."
    ),
}

CAUSE = Cause(NAME, image_fixes=_FIXES)
