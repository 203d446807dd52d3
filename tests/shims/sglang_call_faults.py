"""SGLang's scheduler does not import veRL, which loads `tests.runs.call_faults` into every other process."""

import importlib


def install(_plugin):
    importlib.import_module("tests.runs.call_faults")
