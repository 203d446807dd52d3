"""The exact engine beside vLLM, in one process, on the rollout of `benchmarks.exact`.

Without a GPU, vLLM runs as in tests/engines: its CUDA wheel, with plain torch for its compiled kernels.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import cached_file

from benchmarks.exact import print_throughput, roll, workload
from benchmarks.hardware import describe
from benchmarks.meters import medians
from tim_plugin import make_exact, self_test
from tim_plugin.engine.scheduler import Scheduler
from tim_plugin.engine.selftest import enable_graphs

_ON_CPU = {"enforce_eager": True, "block_size": 32, "compilation_config": {"custom_ops": ["none"]}}


def compare(args: argparse.Namespace) -> None:
    from vllm import LLM, SamplingParams

    device, work = "cuda" if torch.cuda.is_available() else "cpu", workload(32, args.longest)
    options: dict[str, Any] = (
        {"gpu_memory_utilization": 0.4} if device == "cuda" else {**_ON_CPU, "kv_cache_memory_bytes": 1 << 29}
    )
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
    folder = str(Path(cached_file(args.model, "config.json")).parent)  # by name, vLLM wants the whole repository
    if device == "cpu":  # GPT-2's activation looks this kernel up, though it then runs in plain torch
        vars(torch.ops._C)["gelu_new"] = None
    options["skip_tokenizer_init"] = True
    # No prefix cache, which would hold the prompts from one repeat to the next.
    vllm = LLM(folder, dtype="bfloat16", max_model_len=2 * args.longest, enable_prefix_caching=False, **options)
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in work]
    params = [SamplingParams(max_tokens=length, ignore_eos=True, logprobs=0, detokenize=False) for _, length in work]
    make_exact(model)
    engine, evidence = Scheduler(model), self_test(model)
    if device == "cuda":
        enable_graphs(engine, evidence)
    arms = {"vLLM": lambda: vllm.generate(prompts, params, use_tqdm=False), "exact": lambda: roll(engine, work)}
    print(f"{args.model} on {describe(device)}")
    print_throughput(medians(arms, args.repeats), work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--longest", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if torch.cuda.is_available() or "TIM_TEST_FOLDER" in os.environ:
        return compare(args)
    engines, shims = Path(sys.prefix, "engines"), Path(__file__).parents[1] / "tests" / "shims"
    if not (engines / "vllm").exists():
        sys.exit(f"vLLM is not installed. Run tests/engines/install.sh {sys.prefix}")
    with tempfile.TemporaryDirectory() as folder:  # the shims load when Python starts
        variables = {"PYTHONPATH": os.pathsep.join(map(str, [shims, engines / "vllm", engines / "serving"]))}
        variables |= {"TIM_TEST_FOLDER": folder, "TORCHDYNAMO_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}
        subprocess.run([sys.executable, "-m", __spec__.name, *sys.argv[1:]], env=os.environ | variables, check=True)


if __name__ == "__main__":
    main()
