"""Each report with its fault, and the causes that would send a user to the right place. These are model-labelled."""

from dataclasses import dataclass

from benchmarks.doctor.unseen import engine_faults as engine
from benchmarks.doctor.unseen import trainer_faults as trainer
from benchmarks.doctor.unseen.checkpoints import MAKERS
from benchmarks.doctor.unseen.sides import Engine, Trainer


@dataclass(frozen=True)
class Case:
    """`report` is OWNER/REPOSITORY#NUMBER on GitHub. A healthy control has no `fault`."""

    report: str
    checkpoint: str
    fault: type[Engine] | type[Trainer] | None = None
    causes: tuple[str, ...] = ()
    temperature: float = 1.0

    @property
    def name(self) -> str:
        return self.report.rpartition("/")[2].replace("#", "-").lower()

    @property
    def side(self) -> str | None:
        if self.fault is None:
            return None
        return "engine" if issubclass(self.fault, Engine) else "trainer"


CONTROLS = [Case(f"control-{checkpoint}", checkpoint) for checkpoint in MAKERS]
_ENGINE = [
    Case("vllm-project/vllm#34186", "lora", engine.AdapterMatchesNothing, ("stale_weights", "adapter_setting")),
    Case("radixark/miles#1087", "lora", engine.AdapterMergedAndApplied, ("adapter_setting", "wrong_weights")),
    Case("NVIDIA-NeMo/RL#3259", "tuned", engine.SecondStageNeverSynced, ("stale_weights",)),
    Case("THUDM/slime#1840", "tuned", engine.SquareWeightNotTransposed, ("wrong_weights",)),
    Case("NeuraLegion/shainet#111", "smol", engine.InterleavedRope, ("position_ids", "model_setting")),
    Case(
        "Wenyueh/MinivLLM#98",
        "smol",
        engine.PrefillIgnoresCachedBlocks,
        ("attention_mask", "position_ids", "truncated_prompt", "ignored_prefix_cache"),
    ),
    Case("ggml-org/llama.cpp#27972", "gpt2", engine.ZeroUnderSpeculation, ("filler_log_probs", "wrong_log_probs")),
    Case("NVIDIA-NeMo/RL#3297", "gpt2", engine.FirstEntryReported, ("wrong_log_probs",)),
    Case("RL-Align/RL-Kernel#81", "gpt2", engine.TemperatureTwice, ("temperature",), temperature=0.8),
    Case("vllm-project/vllm#43894", "gpt2", engine.StaleAllowedTokens, ("constrained_decoding", "logits_processor")),
    Case("huggingface/trl#3686", "smol", engine.PaddingSentAsText, ("retokenized", "attention_mask"), temperature=0.9),
    Case("huggingface/trl#3601", "gpt2", engine.PromptNotTruncated, ("truncated_prompt", "retokenized")),
]
_TRAINER = [
    Case("huggingface/trl#6800", "gpt2", trainer.NoPositionIds, ("position_ids",), temperature=0.9),
    Case("huggingface/trl#2708", "smol", trainer.NoAttentionMask, ("attention_mask",), temperature=0.9),
    Case("huggingface/transformers#48748", "gpt2", trainer.NotCausal, ("attention_mask",)),
    Case("NVIDIA/Megatron-LM#2370", "gpt2", trainer.PaddedVocabulary, ("vocabulary",)),
    Case("NVIDIA/Megatron-LM#7452", "gpt2", trainer.GatheredLogitsTakenForShards, ("vocabulary", "wrong_log_probs")),
    Case("huggingface/trl#4612", "untied-lora", trainer.HeadAdapterSkipped, ("stale_weights", "adapter_setting")),
    Case("Blaizzy/mlx-vlm#845", "lora", trainer.AlphaNotDividedByRank, ("adapter_setting",)),
    Case("huggingface/transformers#44380", "layer-scaled", trainer.LayerScaleIgnored, ("model_setting",)),
    Case("EleutherAI/gpt-neox#962", "gpt2", trainer.BiasAddedOnEachRank, ("module_output", "wrong_weights")),
    Case("awslabs/keys_values#141", "gpt2", trainer.FinalNormSkipped, ("module_output",)),
    Case("unslothai/unsloth-zoo#810", "lora", trainer.FourBitBase, ("precision",)),
    Case("huggingface/trl#4", "tuned", trainer.DropoutOn, ("dropout",)),
]
CASES = {case.name: case for case in (*CONTROLS, *_ENGINE, *_TRAINER)}
