"""The two sides have images of one size with different pixels."""

from tim_plugin.doctor.cause import Cause

NAME = "wrong_image"
_FIX = "Give both sides the same images. Augment or draw on one before it is sent to the engine, or else on a copy."

CAUSE = Cause(NAME, image_fixes={"trainer": _FIX, "engine": _FIX})
