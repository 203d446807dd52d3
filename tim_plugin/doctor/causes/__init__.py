"""One file a cause. A file that defines `CAUSE` here is all that it takes to add one."""

import functools
import importlib
import pkgutil

from tim_plugin.doctor.cause import Cause, Cost
from tim_plugin.doctor.rescore.search import Trials


@functools.cache
def all_causes() -> dict[str, Cause]:
    """Returns the causes by name, in the order in which they are tried."""
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    causes = sorted((module.CAUSE for module in modules), key=lambda cause: (cause.cost, cause.order, cause.name))
    return {cause.name: cause for cause in causes}


def trials_up_to(cost: Cost) -> dict[str, Trials]:
    return {name: cause.trials for name, cause in all_causes().items() if cause.trials and cause.cost <= cost}
