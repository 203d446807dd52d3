"""The calls that the plugin makes into a run's workers and engines, by the names that `call_faults` knows them."""

MODES = ("fails", "late", "oom")
# Remote calls, by their function, and what runs inside a process's own work.
_EVERY_RECIPE = {
    "look": "each worker's version",
    "_install_agents": "following the agent loops",
    "loss.install": "wrapping the loss",
    "shards.install": "having the ranks weigh their rows",
}
_ALIGNMENT = {
    "_decoders_at_start_up": "listing an engine's servers, at start-up",
    "_join_legs": "joining prefill and decode",
    "alignment.install": "aligning the trainer's model",
    "uninstall": "undoing that",
    "connect_replicas": "connecting the ranks that share routes",
    "generate": "the request that checks the engine's head",
}
_OF_ENGINE = {
    "vllm": {"_require_plugin": "checking that vLLM has the plugin", "scoring": "scoring that request, inside vLLM"},
    "sglang": {"sglang.install": "decoding SGLang's routes"},
}
EACH_STEP = {
    "trace": "the token check, in an agent loop",
    "weighing": "measuring and weighing, in a training rank",
    "take_shard": "fetching the result",
    "checking": "checking the batch, in the driver",
    "loss": "measuring, in the loss",
    "_drain": "fetching a rank's totals",
    "start": "arming the trainer's fingerprint",
    "tap": "taking it, inside the sync",
    "take_sent": "fetching it",
    "_decoders": "listing an engine's servers",
    "_read": "asking for an engine's fingerprint",
    "fingerprint": "taking it, on one of the engine's ranks",
    "fingerprints": "taking it, on all of them",
    "_fetch": "fetching it",
}
# In the repair of a lost sync. The sync and the reading go wrong once: no run survives a sync that always fails.
REPAIR = {
    "repair.sleep": "sending the engine back to sleep",
    "repair.sync": "veRL's sync, again",
    "repair.read": "reading the weights again",
    "repair.reset": "resetting the prefix cache",
}
START_UP = {**_EVERY_RECIPE, **_ALIGNMENT, **_OF_ENGINE["vllm"], **_OF_ENGINE["sglang"]}
# These have no deadline of their own: being late only makes the step that they are part of longer.
WITHIN_A_STEP = ("trace", "weighing", "checking", "loss", "tap", "repair.sleep", "repair.sync")
# A diagnosis that was asked for, and that the run has to survive.
DIAGNOSIS = (
    *("live.drain:fails", "live.ask:fails", "live.ask:oom", "live.generate:fails", "live.record:oom"),
    *("live.decode:late", "live.call:fails", "live.call:late", "live.layer:oom", "live.head:oom", "live.noise:oom"),
)


def calls(recipe, engine):
    aligns = {**_ALIGNMENT, **_OF_ENGINE[engine]} if recipe == "auto" else {}
    if recipe != "auto" and engine == "sglang":
        aligns = {"_decoders_at_start_up": _ALIGNMENT["_decoders_at_start_up"]}
    return [*_EVERY_RECIPE, *aligns, *EACH_STEP, *(REPAIR if recipe == "auto" else ())]
