"""Gives vLLM's CPU platform the GPU's way of compiling: Inductor, on the pieces between attention layers."""

import os

import wrapt


def install(cpu):
    platform = cpu.CpuPlatform
    platform.is_sleep_mode_available = lambda _: True
    platform.use_custom_op_collectives = classmethod(lambda _: True)
    wrapt.wrap_function_wrapper(platform, "check_and_update_config", _keep_mode)
    wrapt.register_post_import_hook(_hide_experts, "vllm.model_executor.layers.fused_moe.runner.moe_runner")
    wrapt.register_post_import_hook(_reduce_into_a_copy, "vllm.distributed.device_communicators.cpu_communicator")
    wrapt.register_post_import_hook(_skip_kernel_fixes, "vllm.compilation.passes.utility.fix_functionalization")


def _keep_mode(original, _platform, args, kwargs):
    """The platform would trace the model as one piece."""
    compilation = args[0].compilation_config
    mode = compilation.mode
    original(*args, **kwargs)
    compilation.mode = mode
    compilation.compile_sizes = compilation.compile_sizes or []  # vLLM fills this in only beside CUDA graphs
    os.environ.pop("TORCHDYNAMO_DISABLE", None)  # for the engine's processes alone


def _hide_experts(moe_runner):
    """On a GPU a layer of experts is one operator, which the compiler does not look into."""
    operators = moe_runner.torch.ops.vllm

    def select_forward(runner):
        return operators.moe_forward if runner._shared_experts is None else operators.moe_forward_shared

    moe_runner.MoERunner._select_forward = select_forward


def _reduce_into_a_copy(communicators):
    """The compiler takes that operator to return a new tensor, as a GPU's does, and reuses the memory of its input."""

    @wrapt.patch_function_wrapper(communicators.CpuCommunicator, "all_reduce")
    def all_reduce(original, _communicator, args, _kwargs):
        return original(args[0].clone())


def _skip_kernel_fixes(passes):
    """This pass looks up compiled kernels by name, and the CPU has none of them."""
    passes.FixFunctionalizationPass.__call__ = lambda _pass, _graph: None
