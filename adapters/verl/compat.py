"""Which veRL this adapter was written against."""

import inspect
import os
from typing import Any

from tim_adapters.verl.engines.built_in import BUILT_IN as BUILT_IN
from tim_plugin import TimError

SUPPORTED_VERL = "0.9.1"
ALLOW_UNTESTED = "TIM_ALLOW_UNTESTED_VERL"


def is_supported(verl_version: str) -> bool:
    return verl_version.partition("+")[0].partition(".post")[0] == SUPPORTED_VERL


def require_supported_verl() -> None:
    import verl

    if not is_supported(verl.__version__) and os.environ.get(ALLOW_UNTESTED) != "1":
        raise TimError(
            f"veRL {verl.__version__} is installed, and this release supports {SUPPORTED_VERL}. "
            f"Run `pip install verl=={SUPPORTED_VERL}`, or set {ALLOW_UNTESTED}=1 on every node to try it anyway."
        )


def require_method(owner: Any, name: str, *parameters: str) -> Any:
    """The method that we are about to extend, if it takes the parameters that we expect."""
    method = getattr(owner, name, None)
    if not callable(method) or not set(parameters) <= set(inspect.signature(method).parameters):
        title = owner.__name__ if isinstance(owner, type) else type(owner).__name__
        raise TimError(
            f"{title} has no method {name}({', '.join(parameters)}), as it does in veRL {SUPPORTED_VERL}, "
            "so the plugin cannot attach to it. Use that version, unmodified."
        )
    return method
