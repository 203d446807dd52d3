"""Loads the Hugging Face model that a command names."""

import argparse
from typing import Any

from tim_plugin.errors import TimError


def load_pretrained(kind: str, args: argparse.Namespace, **options: Any) -> Any:
    """`transformers.KIND.from_pretrained` on `args.model`."""
    try:
        import transformers
    except ImportError as error:
        raise TimError("loading a model needs transformers: pip install transformers") from error
    try:
        return getattr(transformers, kind).from_pretrained(
            args.model, trust_remote_code=args.trust_remote_code, **options
        )
    except Exception as error:  # transformers, safetensors and the hub each have their own
        raise TimError(f"{kind} cannot load {args.model}: {error}") from error
