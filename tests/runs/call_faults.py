"""Imported in every process of a test run. Makes the plugin's calls into workers and engines go wrong in turn.

$CALL_FAULTS lists the cases, as CALL:MODE. Each has an odd step to itself, and the step after it has no fault. For a
call of start-up, that step first sets the workers up again. A call whose name starts with `live` is a diagnosis's.

    fails    the call raises before it has done anything
    late     it answers after the driver's deadline
    oom      it runs out of memory once it has done its work, so that its effects stay and its answer is lost
"""

import functools
import os
import time
import traceback
from pathlib import Path

import ray
import torch
import wrapt

from tests.runs.fault_matrix import START_UP

_FOLDER = Path(os.environ["TIM_TEST_FOLDER"])
_ARMED = _FOLDER / "armed.txt"
_DEADLINE_SECONDS = 3
_OWN_FRAMES = ("_callers", "_intercept", "<listcomp>")
_has_been_late = set()
_hooks = []


def _note(file, text):
    with (_FOLDER / file).open("a") as log:
        print(text, file=log)


def _mode(call):
    armed, _, mode = (_ARMED.read_text() if _ARMED.exists() else "").partition(":")
    if (armed, call) == ("uninstall", "alignment.install"):  # which is what makes the driver uninstall
        return "fails"
    return mode if armed == call else None


def _go_wrong(call, mode, function):
    _note("fired.txt", f"{call}:{mode}")
    if mode == "fails":
        raise RuntimeError(f"{call} was made to fail")
    if mode == "late":
        time.sleep(0 if call in _has_been_late else _DEADLINE_SECONDS + 0.5)
        _has_been_late.add(call)
        return function()
    function()
    raise torch.OutOfMemoryError(f"{call} was made to run out of memory")


def _callers():
    return [frame for frame, _ in traceback.walk_stack(None)]


def _module_of(frame):
    """Generated code has none."""
    return frame.f_globals.get("__name__", "")


def _in_actor(process, call, mode, function, *args):
    """Of the training ranks only the last is hit, unless the call goes to the first alone."""
    is_spared = hasattr(process, "worker_dict") and not _is_last_rank() and call not in ("start", "take_sent")
    run = functools.partial(function, process, *args)
    return run() if is_spared else _go_wrong(call, mode, run)


def _name(method, args, kwargs):
    if method == "generate" and "temperature" in kwargs["sampling_params"]:
        return "live.generate"
    if any(frame.f_code.co_name == "resend" for frame in _callers()):
        return "repair.read"
    if method != "__ray_call__":
        return method
    function = args[1] if args[0].__name__ == "on_own_device" else args[0]
    name, module = function.__name__, function.__module__.rpartition(".")[2]
    if name == "_align":
        return "alignment.install"
    if name == "install":
        return f"{module}.install"
    if name == "in_server_loop":
        return "abort" if args[2].__name__ == "abort" else "live.ask"
    if name in ("call", "drain"):
        return f"live.{name}"
    if name == "_decoders" and any(frame.f_code.co_name == "align" for frame in _callers()):
        return "_decoders_at_start_up"
    return name


def _intercept(remote, method, args, kwargs):
    """Notes each remote call that the plugin makes, and spoils the one that is armed."""
    modules = (_module_of(frame) for frame in _callers() if frame.f_code.co_name not in _OWN_FRAMES)
    caller = next(name for name in modules if not name.startswith("wrapt"))
    if not caller.startswith("tim_adapters.") or args[:1] == (_in_actor,):
        return remote(*args, **kwargs)
    call = _name(method._method_name, args, kwargs)
    _note("calls.txt", call)
    mode = _mode(call)
    if mode is None or (call == "live.ask" and args[3] == '"stop"'):  # an engine that cannot stop tracing is broken
        return remote(*args, **kwargs)
    if call == "repair.read":
        _ARMED.write_text("")
    if method._method_name == "__ray_call__":
        return remote(_in_actor, call, mode, *args)
    spoilt = method._actor.__ray_call__.remote(_in_actor, call, mode, lambda _: None)
    return remote(*args, **kwargs) if mode == "late" else spoilt


@wrapt.when_imported("verl.trainer.ppo.v1.trainer_base")
def _in_driver(module):
    cases = os.environ["CALL_FAULTS"].split()
    attached = []

    @wrapt.when_imported("tim_adapters.verl.trainer.driver")
    def _keep_driver(driver):
        wrapt.wrap_function_wrapper(ray.actor.ActorMethod, "remote", _intercept)

        @wrapt.patch_function_wrapper(driver.Driver, "attach")
        def attach(original, instance, args, _):
            attached[:] = instance, args
            return original(*args)

    @wrapt.when_imported("tim_adapters.verl.trainer.v1")
    def _keep_hooks(v1):
        @wrapt.patch_function_wrapper(v1.Hooks, "_set_up_ranks")
        def set_up_ranks(original, instance, *_):
            _hooks[:] = [instance]
            return original()

    @wrapt.patch_function_wrapper(module.PPOTrainer, "step")
    def step(original, trainer, args, kwargs):
        index, is_even = divmod(trainer.global_steps - 1, 2)
        _arm("" if is_even or index >= len(cases) else cases[index], *attached)
        return original(*args, **kwargs)


def _arm(case, driver, attached_with):
    from tim_adapters.verl import workers

    call, _, mode = case.partition(":")
    _ARMED.write_text("")
    workers.STEP_SECONDS = workers.START_SECONDS = 120
    if case and (driver._setup.off or not _hooks[0]._ranks._installed):
        _set_up_again(driver, attached_with)
    if call in START_UP and driver._launch.tim.features:  # at start-up no rank is aligned yet
        driver._setup._restore_backends()
    _ARMED.write_text(case)
    if mode == "late" and not call.startswith("live"):
        workers.STEP_SECONDS = workers.START_SECONDS = _DEADLINE_SECONDS
    if call in START_UP:
        _set_up_again(driver, attached_with)
    if call == "start":  # it is made for the first sync, and after one that was not checked
        driver._guard._reader.forget_tap()
    if call.startswith("live"):
        request = driver._run._diagnoser.request
        request.parent.mkdir(exist_ok=True)
        request.touch()


def _set_up_again(driver, attached_with):
    setup = driver._setup
    setup.tim, setup.off = driver._launch.tim, []
    driver.attach(*attached_with)
    _hooks[0]._set_up_ranks()
    driver.check_servers(attached_with[0].tokenizer)


def _is_last_rank():
    ranks = torch.distributed
    return not ranks.is_initialized() or ranks.get_rank() == ranks.get_world_size() - 1


def _spoil(target, call, inside=None, is_hit=_is_last_rank):
    """A function that runs within a worker's or an engine's own work. With `inside`, only if that module calls it."""
    module, _, name = target.partition(":")

    def spoilt(original, _, args, kwargs):
        run = functools.partial(original, *args, **kwargs)
        mode = _mode(call)
        if not mode or not is_hit() or (inside and inside not in (_module_of(frame) for frame in _callers())):
            return run()
        return _go_wrong(call, mode, run)

    wrapt.register_post_import_hook(lambda found: wrapt.wrap_function_wrapper(found, name, spoilt), module)


_SCORES, _DIAGNOSIS = "tim_adapters.vllm.prompt_scores", "tim_plugin.doctor.live.in_trainer"
_spoil("tim_plugin.step.metrics:tally_policy", "loss")
_spoil("tim_adapters.verl.actor.shards:correct_shard", "weighing")
_spoil("tim_plugin.run:unsound_rows", "checking")
_spoil("tim_adapters.verl.agent.trace:audit", "trace")
_spoil("tim_adapters.verl.actor.sync_tap:_Tap._add", "tap", is_hit=lambda: True)
_spoil("tim_plugin.guard.weights.fingerprints:of_engine", "fingerprint")
_spoil("tim_plugin.guard.weights.fingerprints:of_engine", "fingerprints", is_hit=lambda: True)
_spoil("vllm.v1.sample.sampler:Sampler.gather_logprobs", "scoring", _SCORES, lambda: not _is_last_rank())
_spoil("vllm.v1.sample.sampler:Sampler.gather_logprobs", "live.scoring", _SCORES)
_spoil("tim_plugin.doctor.live.in_engine:TraceRecorder._record", "live.record")
_spoil("tim_plugin.doctor.locate.compare:NoiseInjector.__call__", "live.noise", _DIAGNOSIS)
_spoil("torch.nn.functional:scaled_dot_product_attention", "live.layer", _DIAGNOSIS)
_spoil("verl.workers.engine.fsdp.transformer_impl:FSDPEngineWithLMHead.prepare_model_outputs", "live.head", _DIAGNOSIS)
_spoil("verl.workers.engine.fsdp.transformer_impl:FSDPEngineWithLMHead.prepare_model_inputs", "live.inputs", _DIAGNOSIS)
# The diagnosis's time runs out while the engine is decoding.
_spoil("vllm.v1.sample.sampler:Sampler.forward", "decoding", is_hit=lambda: True)
_spoil("sglang.srt.layers.sampler:Sampler.forward", "decoding", is_hit=lambda: True)


@wrapt.when_imported("tim_adapters.verl.engines.live")
def _cut_decoding_short(module):
    @wrapt.patch_function_wrapper(module.ServerSide, "decode")
    def decode(original, _, args, kwargs):
        if not _mode("live.decode"):
            return original(*args, **kwargs)
        _note("fired.txt", "live.decode:late")
        _ARMED.write_text("decoding:late")
        return original(*args[:-1], 0.5)


@wrapt.when_imported("tim_adapters.verl.trainer.sync")
def _spoil_repairs(module):
    @wrapt.patch_function_wrapper(module.workers, "run_to_end")
    def run_to_end(original, _, args, kwargs):
        step = next(frame for frame in _callers() if _module_of(frame).startswith("tim_adapters."))
        call = f"repair.{step.f_locals.get('what', 'reset')}"
        if _module_of(step) != module.__name__ or not (mode := _mode(call)):
            return original(*args, **kwargs)
        if call == "repair.sync":
            _ARMED.write_text("")
        return original(lambda: _go_wrong(call, mode, lambda: original(*args, **kwargs)), *args[1:])
