"""`tim probe --save` and `--baseline`: records a model's mismatch on an engine, and compares a later one with it."""

import argparse
import hashlib

import torch

from tim_plugin.cli.paths import require_output_file
from tim_plugin.data.baseline import MOST_SEQUENCES, Baseline, read_baseline, write_baseline
from tim_plugin.doctor.regression import LEAST_SEQUENCES, Verdict, compare_gaps
from tim_plugin.engine.sampler import Sampling
from tim_plugin.errors import TimError
from tim_plugin.hf.loading import load_model
from tim_plugin.hf.types import Model
from tim_plugin.probe import measure, sample, sample_server
from tim_plugin.remote.sampling import RemoteSampler

SEQUENCES = 64
_EXIT_CODES = {Verdict.NO_WORSE: 0, Verdict.WORSE: 1, Verdict.UNDECIDED: 4}
_DIGESTED_ROWS = 1024


def earlier_baseline(args: argparse.Namespace) -> Baseline | None:
    """Also refuses what would make the comparison meaningless, before anything is sampled."""
    require_output_file("--save", args.save)
    if args.capture:
        raise TimError(
            "--capture writes the rollout of the table of fixes. Leave it out when you pass --save or --baseline"
        )
    if not args.baseline:
        if not LEAST_SEQUENCES <= (args.sequences or SEQUENCES) <= MOST_SEQUENCES:
            raise TimError(f"--save needs from {LEAST_SEQUENCES} to {MOST_SEQUENCES} --sequences")
        return None
    own = ("prompts", "sequences", "max_new_tokens", "temperature", "top_p", "top_k")
    if given := [f"--{name.replace('_', '-')}" for name in own if getattr(args, name) is not None]:
        raise TimError(f"--baseline repeats the prompts and settings of its file. Leave out {', '.join(given)}")
    return read_baseline(args.baseline)


def run_gate(
    args: argparse.Namespace,
    earlier: Baseline | None,
    server: RemoteSampler | None,
    prompts: list[list[int]],
    sampling: Sampling,
) -> int:
    model = load_model(args.model, torch.bfloat16, args.device, args.trust_remote_code)
    max_new_tokens = args.max_new_tokens
    digest = _digest(model)
    if earlier and earlier.digest != digest:
        raise TimError(f"{args.baseline} was saved for other weights, those of {earlier.model}. Probe that model")
    if server:
        rollout, _ = sample_server(model, server, prompts, max_new_tokens, args.seed, None)
    else:
        rollout = sample(model, prompts, max_new_tokens, sampling, args.seed, routes=False)
    measured = measure(model, rollout, sets=sampling.truncates)
    gaps = []
    for trajectory, trainer in zip(rollout.trajectories, measured.trainer_log_probs, strict=True):
        gap = (trainer - torch.tensor(trajectory.rollout_log_probs)).abs()
        gaps.append(gap[torch.tensor(trajectory.mask).bool()].tolist())
    now = Baseline(
        format="tim-probe-baseline",
        version=1,
        model=args.model,
        digest=digest,
        engine=server.engine if server else "the built-in engine",
        max_new_tokens=max_new_tokens,
        prompts=prompts,
        gaps=gaps,
        **vars(sampling),
    )
    k3 = measured.metrics["tim/k3"]
    print(f"{args.model} on {now.engine}: k3 is {k3:.2e} over {measured.tokens} tokens of {len(gaps)} sequences")
    code = 0
    if earlier:
        regression = compare_gaps(earlier.gaps, gaps)
        print(regression)
        code = _EXIT_CODES[regression.verdict]
    if args.save and code:
        print(f"{args.save} is not written, so that the next comparison is with a sound baseline")
    elif args.save:
        write_baseline(args.save, now)
        print(f"Wrote {args.save}")
    return code


def _digest(model: Model) -> str:
    embeddings = model.get_input_embeddings().weight.detach()
    rows = embeddings[:: max(1, len(embeddings) // _DIGESTED_ROWS)]
    return hashlib.sha256(rows.float().cpu().numpy().tobytes()).hexdigest()
