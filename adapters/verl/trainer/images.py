"""The driver's part in the image check: it asks the agent-loop workers for what a batch does not carry."""

from collections.abc import Sequence

from tim_adapters.verl import workers
from tim_adapters.verl.agent.images import image_files, take_lost
from tim_adapters.verl.engines.protocol import Servers
from tim_plugin.data.rollouts import Rollouts
from tim_plugin.failures import Failures


class AgentImages:
    def __init__(self, agents: Servers, failures: Failures) -> None:
        self._agents = agents
        self._failures = failures

    def add_to(self, rollouts: Rollouts) -> None:
        rollouts.load_images = self._load
        with self._failures.contained("rows that were lost over their images are not reported"):
            answers = workers.call_each(self._agents, take_lost, seconds=workers.STEP_SECONDS)
            rollouts.lost_rows = [row for rows in answers for row in rows]

    def _load(self, digests: Sequence[str], budget: float) -> dict[str, bytes]:
        answers = workers.call_each(self._agents, image_files, digests, budget, seconds=workers.STEP_SECONDS)
        return {digest: file for files in answers for digest, file in files.items()}
