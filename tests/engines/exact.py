"""Rollouts from veRL's own servers, beside the trainer's log-probs for the same tokens."""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.launcher import environment, launch
from tests.training import ROLLOUT
from tim_plugin import SyncCheck, fingerprint, make_exact
from tim_plugin.cli.demo import as_overrides
from tim_plugin.data.set_codec import decode_sets
from tim_plugin.exact.scores import LogitMask, exact_scores
from tim_plugin.guard.weights.fingerprints import Fingerprint
from tim_plugin.hf.loading import load_model, load_pretrained

TEMPERATURE = 0.7
SETTINGS = {
    "+tim_platform": "cpu",
    "+tim": "exact",
    "actor_rollout_ref.model.path": "model",
    "data.max_response_length": 12,
    f"{ROLLOUT}.load_format": "auto",
    f"{ROLLOUT}.temperature": TEMPERATURE,
    f"{ROLLOUT}.max_num_seqs": 8,
}
STOCK = {"+tim": "monitor"}


@dataclass
class Served:
    folder: Path
    engine: str
    found: dict

    def __post_init__(self):
        self.model = load_model(self.folder / "model", torch.bfloat16)
        make_exact(self.model)
        limit = len(load_pretrained("AutoTokenizer", self.folder / "model"))
        self.mask = LogitMask(limit) if self.engine == "vllm" else None

    @property
    def ranks(self):
        return [Fingerprint.from_text(text) for text in self.found["ranks"]]

    def sync_check(self):
        return SyncCheck()(fingerprint(self.model.state_dict().items()), self.ranks)

    @torch.no_grad()
    def differing(self):
        """How many of the sampled tokens' log-probs are not the trainer's, and how many there are."""
        count = total = 0
        for prompt, sampled, log_probs, sets in self.found["rows"]:
            logits = self.model(torch.tensor([prompt + sampled[:-1]]), logits_to_keep=len(sampled)).logits[0]
            kept = decode_sets(sets) if sets else None
            temperature = torch.full((len(sampled),), TEMPERATURE)
            expected, _ = exact_scores(logits, torch.tensor(sampled), temperature, kept, mask=self.mask)
            count += int((expected != torch.tensor(log_probs)).sum())
            total += len(sampled)
        return count, total


def serve(folder, prompts, stacks, settings=None, program="exact_rollout"):
    """The model is in `folder / "model"`. A prompt that shares a prefix with the first finds it cached."""
    torch.save(prompts, folder / "prompts.pt")
    launched = {key: value for stack in stacks for key, value in stack.settings.items()} | SETTINGS | (settings or {})
    command = [sys.executable, "-m", f"tests.engines.programs.{program}", *as_overrides(launched)]
    launch(command, folder, environment(folder, *stacks))
    return Served(folder, launched[f"{ROLLOUT}.name"], torch.load(folder / "output.pt", weights_only=False))
