"""Rollout throughput of exact mode's model beside the stock one, in the same vLLM or SGLang.

Without a GPU the engines run as in tests/engines: their CUDA wheels, with plain torch for their compiled kernels.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

from benchmarks.exact import Work, print_throughput, workload
from benchmarks.hardware import describe
from benchmarks.meters import medians
from tim_plugin.serve.options import ServeOptions

_VLLM_ON_CPU = {"enforce_eager": True, "block_size": 32, "kv_cache_memory_bytes": 1 << 29}
_SGLANG_ON_CPU = {
    **{"device": "cpu", "attention_backend": "torch_native", "grammar_backend": "none"},
    **{"disable_overlap_schedule": True, "disable_cuda_graph": True, "max_total_tokens": 8192},
}
_VARIABLES = {"TIM_VLLM": "1", "TIM_SGLANG": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
_VARIABLES |= {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}
_ON_CPU = {"TORCHDYNAMO_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "SGLANG_USE_CPU_ENGINE": "1"}
_ON_CPU |= {"GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0", "SGLANG_GRPC_PORT": "50051"}


def start_vllm(folder: str, is_exact: bool, work: Work) -> Callable[[], object]:
    from vllm import LLM, SamplingParams

    compilation: dict[str, object] = {} if torch.cuda.is_available() else {"custom_ops": ["none"]}
    options: dict[str, Any] = {} if torch.cuda.is_available() else dict(_VLLM_ON_CPU)
    if is_exact:
        compilation |= {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
        options["hf_overrides"] = ServeOptions().as_overrides()
    options |= {"max_model_len": 2048, "enable_prefix_caching": False, "skip_tokenizer_init": True}
    engine = LLM(folder, dtype="bfloat16", compilation_config=compilation, **options)
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in work]
    params = [SamplingParams(max_tokens=length, ignore_eos=True, logprobs=0, detokenize=False) for _, length in work]
    return lambda: engine.generate(prompts, params, use_tqdm=False)


def start_sglang(folder: str, is_exact: bool, work: Work) -> Callable[[], object]:
    from sglang import Engine

    options: dict[str, Any] = {} if torch.cuda.is_available() else dict(_SGLANG_ON_CPU)
    if is_exact:
        options["json_model_override_args"] = json.dumps(ServeOptions().as_overrides())
        options["disable_prefill_cuda_graph"] = True
    options |= {"context_length": 2048, "disable_radix_cache": True, "skip_tokenizer_init": True}
    engine = Engine(model_path=folder, dtype="bfloat16", **options)
    params = [{"max_new_tokens": length, "ignore_eos": True} for _, length in work]
    return lambda: engine.generate(
        input_ids=[prompt for prompt, _ in work], sampling_params=params, return_logprob=True
    )


ENGINES = {"vllm": start_vllm, "sglang": start_sglang}


def time_arm(args: argparse.Namespace, work: Work) -> None:
    """No prefix is cached, which would hold the prompts from one repeat to the next."""
    import psutil

    folder = str(Path(cached_file(args.model, "config.json")).parent)  # by name, vLLM wants the whole repository
    rollout = ENGINES[args.engine](folder, args.arm == "exact", work)
    Path(args.result).write_text(str(medians({args.arm: rollout}, args.repeats)[args.arm]))
    for child in psutil.Process().children(recursive=True):  # Python would wait for SGLang's for ever
        child.kill()


def environment(engine: str, folder: str) -> dict[str, str]:
    if torch.cuda.is_available():
        return os.environ | _VARIABLES
    engines = Path(sys.prefix, "engines")
    if not (engines / engine).exists():
        sys.exit(f"{engine} is not installed. Run tests/engines/install.sh {sys.prefix}")
    path = [Path(__file__).parents[1] / "tests" / "shims", engines / engine, engines / "serving"]
    return (
        os.environ | _VARIABLES | _ON_CPU | {"PYTHONPATH": os.pathsep.join(map(str, path)), "TIM_TEST_FOLDER": folder}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=ENGINES, default="vllm")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one that is downloaded")
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--longest", type=int, default=64, help="of the prompts, and of the answers")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--arm", help=argparse.SUPPRESS)
    parser.add_argument("--result", help=argparse.SUPPRESS)
    args = parser.parse_args()
    work = workload(args.sequences, args.longest)
    if args.arm:
        return time_arm(args, work)
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for arm in ("stock", "exact"):  # each in a process of its own, since exact mode changes the sampler
            result = Path(folder, arm)
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], f"--arm={arm}", f"--result={result}"]
            subprocess.run(command, env=environment(args.engine, folder), stdout=sys.stderr, check=False)
            if not result.exists():
                sys.exit(f"{args.engine} did not finish with the {arm} model")
            seconds[arm] = float(result.read_text())
    print(f"{args.model} in {args.engine} on {describe('cuda' if torch.cuda.is_available() else 'cpu')}")
    print_throughput(seconds, work)


if __name__ == "__main__":
    main()
