"""An endpoint for OpenAI's and Anthropic's clients that sends an engine token ids, and records what it sampled."""

from importlib.util import find_spec

from tim_plugin.errors import TimError

_PACKAGES = ("starlette", "uvicorn", "jsonschema", "transformers", "jinja2")


def require_packages(feature: str, *further: str) -> None:
    if missing := [name for name in (*_PACKAGES, *further) if find_spec(name) is None]:
        raise TimError(f"{feature} needs {', '.join(missing)}. In a clone of tim-plugin, run `pip install '.[proxy]'`")
