"""How much the proxy takes on. docs/agents.md states the same."""

from dataclasses import dataclass

MAX_CHOICES = 128
# In a request: its images, the file of one, and the pixels of those that the proxy has not seen before.
MAX_IMAGES = 1024
MAX_IMAGE_BYTES = 20 << 20
MAX_NEW_PIXELS = 1 << 28
# In place of `Limits.body_bytes` where images are served, since an agent sends all of them again at each turn.
IMAGES_BODY_BYTES = 64 << 20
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
