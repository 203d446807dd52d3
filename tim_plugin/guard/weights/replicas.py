"""The sync checks of a run's engines. Replicas that have always held the same are compared once."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from tim_plugin.guard.weights.fingerprints import Fingerprint
from tim_plugin.guard.weights.sync import SyncCheck, SyncResult


class ReplicaChecks:
    def __init__(self, quantized: bool) -> None:
        self._unused = SyncCheck(quantized=quantized)
        self._checks: dict[str, SyncCheck] = {}

    def __call__(
        self, sent: Fingerprint, held: Mapping[str, Sequence[Fingerprint]], version: int | None
    ) -> dict[str, SyncResult]:
        """Engines hold the same if they come with the same objects. Their findings name the first of them."""
        alike: dict[tuple[SyncCheck, tuple[Fingerprint, ...]], list[str]] = defaultdict(list)
        for name, ranks in held.items():
            alike[self._checks.get(name, self._unused), tuple(ranks)].append(name)
        sharers = Counter(self._checks.values())
        results: dict[str, SyncResult] = {}
        for (check, ranks), names in alike.items():
            if sharers[check] != len(names) or check.name != names[0]:  # they are new, or part ways with others
                check = check.fork(names[0])
                self._checks |= dict.fromkeys(names, check)
            results |= dict.fromkeys(names, check(sent, ranks, version))
        return results
