"""Writes values as Hydra's command line reads them."""

import json
import re
from pathlib import Path

# Text that Hydra reads as itself with no quotes.
_PLAIN_TEXT = re.compile(r"(?!(?:true|false|null|inf|nan)$)[a-z/][\w./-]*", re.ASCII | re.IGNORECASE)


def override_value(value: object) -> str:
    """Any path stays one piece of text."""
    if not isinstance(value, Path | str):
        return json.dumps(value)
    if _PLAIN_TEXT.fullmatch(str(value)):
        return str(value)
    return "'" + str(value).replace("'", r"\'").replace("${", r"\${") + "'"
