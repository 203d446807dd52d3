"""The process's limit of open files, and how many connections fit under it."""

import resource
from contextlib import suppress

from tim_plugin.errors import TimError

# Linux's usual ceiling, and macOS's, for a hard limit that claims to be infinite.
_CEILINGS = (1 << 20, 10240)
# For the interpreter's and a GPU's own files, a journal, and the captures that are being written.
_RESERVED = 128


def raise_limit() -> None:
    """Raises the soft limit as far as the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for ceiling in _CEILINGS:
        wanted = min(_finite(hard), ceiling)
        if wanted <= _finite(soft):
            return
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return


def max_connections() -> int:
    """Returns how many connections from clients fit, if each needs another to the engine."""
    limit = _finite(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    needed = _RESERVED + 4
    if limit < needed:
        raise TimError(f"the limit of open files is {limit}, and the proxy needs {needed}. Raise it with `ulimit -n`")
    return (limit - _RESERVED) // 2


def _finite(limit: int) -> int:
    return _CEILINGS[0] if limit == resource.RLIM_INFINITY else limit
