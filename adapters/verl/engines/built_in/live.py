"""The built-in engine's server, as the engine's side of a live diagnosis."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tim_adapters.verl import workers
from tim_adapters.verl.engines.live import Access
from tim_plugin.doctor.live.sides import EngineAnswer, TraceRequest
from tim_plugin.hf.settings import Settings


class BuiltInSide:
    """It keeps its weights while it sleeps, and answers between two steps of any other request."""

    temperature = 1.0
    is_idle = True

    def __init__(self, access: Access) -> None:
        self._server = access.server

    def awake(self) -> AbstractContextManager[object]:
        return nullcontext()

    def settings(self) -> Settings:
        return self._call(workers.STEP_SECONDS, "settings")[0]

    def prefill(self, watch: TraceRequest, seconds: float) -> EngineAnswer:
        answer, version = self._call(seconds, "prefill", watch)
        answer.version = version
        return answer

    def decode(self, watch: TraceRequest, tokens: int, seconds: float) -> EngineAnswer:
        return self._call(seconds, "decode", watch, tokens)[0]

    def _call(self, seconds: float, *call: object) -> Any:
        return workers.wait([self._server.diagnose.remote(*call)], seconds)[0]
