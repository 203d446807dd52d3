"""Measure a model's mismatch, and what each fix removes, before training."""

import argparse
import itertools
import reprlib
from pathlib import Path

import torch

from tim_plugin.cli import gate
from tim_plugin.cli.paths import require_output_file
from tim_plugin.cli.prompts import Prompt, read_prompts
from tim_plugin.data.capture import write_capture
from tim_plugin.engine.sampler import Sampling
from tim_plugin.errors import TimError
from tim_plugin.hf.loading import load_model, load_pretrained, require_device
from tim_plugin.hf.sharded import hugging_face_folder
from tim_plugin.hf.types import Model, Tokenizer
from tim_plugin.probe import probe, probe_server
from tim_plugin.remote.sampling import RemoteSampler

PROMPTS = (
    "Explain why the sky is blue at noon and red at sunset.",
    "A train covers 180 km in 2.5 hours. How far does it go in 4 hours? Show each step.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Tell a story about a lighthouse keeper who finds a map.",
    "Compare hash tables with balanced trees.",
    "Prove that the square root of 2 is irrational.",
    "Plan three days in Lisbon for someone who likes old maps.",
    "How does a vaccine train the immune system?",
)
_DEFAULTS = {"sequences": 16, "max_new_tokens": 64, "temperature": 1.0, "top_p": 1.0, "top_k": 0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face model: its name or folder")
    add("--url", help="measure this running vLLM or SGLang server, which serves MODEL, not the built-in engine")
    add("--capture", metavar="FILE", type=Path, help="write the rollout with no fix here; .gz compresses it")
    add("--save", metavar="FILE", type=Path, help="record the mismatch here, in place of the table of fixes")
    add("--baseline", metavar="FILE", type=Path, help="say whether the mismatch is worse than in this saved file")
    add("--prompts", metavar="FILE", type=Path, help="one prompt a line, as text or as JSON Lines, or a parquet file")
    add("--sequences", type=int, help="completions to sample, cycling through the prompts (default: 16; 64 to save)")
    add("--max-new-tokens", type=int, help="the longest completion (default: 64)")
    add("--temperature", type=float, help="default: 1")
    add("--top-p", type=float, help="default: 1")
    add("--top-k", type=int, help="default: 0, which keeps all")
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="default: %(default)s")
    add("--trust-remote-code", action="store_true", help="run the code in the model's repository")


def run(args: argparse.Namespace) -> int:
    """Prints the table. Unusable input raises `TimError`."""
    is_gate = bool(args.save or args.baseline)
    earlier = gate.earlier_baseline(args) if is_gate else None
    defaults = _DEFAULTS | {"sequences": gate.SEQUENCES} if is_gate else _DEFAULTS
    for name, default in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, getattr(earlier, name, default))
    sampling = Sampling(args.temperature, args.top_p, args.top_k)
    if min(args.sequences, args.max_new_tokens) < 1:
        raise TimError("--sequences and --max-new-tokens must be at least 1")
    if args.url and (sampling.temperature != 1 or sampling.truncates):
        raise TimError(
            "--url measures at temperature 1 with no truncation, since a server does not say whether its "
            "log-probs include them. Leave out --temperature, --top-p and --top-k"
        )
    require_output_file("--capture", args.capture)
    require_device(args.device)
    server = RemoteSampler(args.url) if args.url else None
    if earlier:
        prompts = earlier.prompts
    else:
        prompts = load_prompts(args.model, args.prompts, args.sequences, args.trust_remote_code)
    if is_gate:
        return gate.run_gate(args, earlier, server, prompts, sampling)

    def load(dtype: torch.dtype) -> Model:
        return load_model(args.model, dtype, args.device, args.trust_remote_code)

    if server:
        report = probe_server(load, server, prompts, args.max_new_tokens, args.seed)
    else:
        report = probe(load, prompts, args.max_new_tokens, sampling, args.seed)
    engine = f"{server.engine} at {server.url}" if server else "the built-in engine"
    print(f"{args.model}: {engine} against one teacher-forced pass in bf16 on {args.device}\n\n{report}")
    if args.capture:
        try:
            write_capture(args.capture, report.capture_records())
        except OSError as error:
            raise TimError(f"cannot write {args.capture}: {error}") from error
        print(f"Wrote {args.capture}")
    return 0


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    if isinstance(prompt, str):
        if not tokenizer.chat_template:
            return list(tokenizer(prompt)["input_ids"])
        prompt = [{"role": "user", "content": prompt}]
    elif ids := _token_ids(prompt):
        return ids
    try:
        return list(tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"])
    except Exception as error:  # a template raises what it likes
        raise TimError(f"the model's chat template cannot encode {reprlib.repr(prompt)}: {error}") from error


def load_prompts(model: str, path: Path | None, count: int, trust_remote_code: bool) -> list[list[int]]:
    given = list(itertools.islice(read_prompts(path) if path else PROMPTS, count))
    if not given:
        raise TimError(f"{path} holds no prompt")
    prompts = [_token_ids(prompt) for prompt in given]
    if not all(prompts):
        tokenizer = load_pretrained("AutoTokenizer", hugging_face_folder(model), trust_remote_code)
        prompts = [encode_prompt(tokenizer, prompt) for prompt in given]
    if not all(prompts):
        raise TimError(f"{model} has no usable tokenizer: give --prompts as JSON lists of token ids")
    return [prompts[index % len(prompts)] for index in range(count)]


def _token_ids(prompt: Prompt) -> list[int]:
    """The result is empty for text and for messages."""
    return [token for token in prompt if isinstance(token, int)]
