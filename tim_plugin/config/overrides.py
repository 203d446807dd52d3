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
    # A backslash is special only before a quote, at the end, and before the ${...} that OmegaConf would expand.
    text = re.sub(r"(\\*)(\$\{)", r"\1\1\\\2", str(value))
    text = re.sub(r"(\\*)'", r"\1\1\\'", text)
    return "'" + re.sub(r"(\\+)\Z", r"\1\1", text) + "'"
