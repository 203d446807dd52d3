"""How much the proxy takes on. docs/proxy.md states the same."""

from dataclasses import dataclass

MAX_CHOICES = 128
# In the kept sets of one reply, and in one set that is asked of a server.
MAX_KEPT_IDS = 1 << 22
MAX_KEPT_TOP_K = 256
MAX_MESSAGES = 16384
MAX_STOPS = 16
MAX_TOOLS = 1024
MAX_TOP = 20
MAX_TURNS = 4096
# Below the 600 s of OpenAI's and Anthropic's clients, which retry what they time out on themselves.
TIMEOUT_SECONDS = 570.0


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 16 << 20
    sessions: int = 4096
    idle_seconds: float = 3600.0
