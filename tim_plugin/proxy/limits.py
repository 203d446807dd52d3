"""How much the proxy takes on. docs/agents.md states the same."""

from dataclasses import dataclass

MAX_CHOICES = 128
MAX_STOPS = 16
MAX_TURNS = 4096


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 16 << 20
    sessions: int = 4096
    idle_seconds: float = 3600.0
