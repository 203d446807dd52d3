"""An image stands in a message's text as a mark, so that whatever moves or joins text keeps it in its place."""

import re
import secrets
from collections.abc import Sequence

from tim_plugin.proxy.errors import unsupported

# No client can know it.
MARK = f"@{secrets.token_hex(8)}@"
# A request brings the file, in base64. Once that is read, the image's digest takes its place.
FILE = "f"
DIGEST = "d"
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_ONLY_INLINE = "An image has to be inline, in base64. The proxy fetches no URL, and holds no uploaded files"


def mark(kind: str, value: str) -> str:
    return f"{MARK}{kind}{value}{MARK}"


def split_marks(text: str) -> tuple[list[str], list[str]]:
    """Returns the texts around the marks, and each mark's kind and value."""
    parts = text.split(MARK)
    return parts[::2], parts[1::2]


def join_lines(texts: Sequence[str]) -> str:
    """Joins them with a line break between two texts, and none beside an image, where a template writes none."""
    parts = list(texts[:1])
    for text in texts[1:]:
        is_beside_image = parts[-1].endswith(MARK) or text.startswith(MARK)
        parts += [text] if is_beside_image else ["\n", text]
    return "".join(parts)


def mark_of_url(url: object, param: str) -> str:
    """This is for OpenAI's image parts."""
    if isinstance(url, dict):
        url = url.get("url")
    if not isinstance(url, str) or not (start := _DATA_URL.match(url)):
        raise unsupported(param, _ONLY_INLINE)
    return mark(FILE, url[start.end() :])


def mark_of_source(source: object, param: str) -> str:
    """This is for Anthropic's image blocks."""
    fields = source if isinstance(source, dict) else {}
    if fields.get("type") == "base64" and isinstance(fields.get("data"), str):
        return mark(FILE, fields["data"])
    return mark_of_url(fields.get("url"), param)
