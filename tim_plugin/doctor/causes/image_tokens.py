"""The tokens that stand for the images, or those around them, differ between the two sides."""

from tim_plugin.doctor.cause import Cause

NAME = "image_tokens"
_FIXES = {
    "trainer": (
        "Give the trainer an image for each run of placeholder tokens. Do not truncate a row within an image, and "
        "keep the policy from sampling the placeholder."
    ),
    "engine": (
        "Have the engine and the agent loop use the same processor. SGLang keeps the ids of the text around an image "
        "only with SGLANG_MM_AVOID_RETOKENIZE=1."
    ),
}

CAUSE = Cause(NAME, image_fixes=_FIXES)
