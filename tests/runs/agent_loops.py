"""Variations on veRL's single-turn loop."""

import asyncio
import math

from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

SPOILT_STEPS = ("a NaN log-prob", "a NaN reward", "filler", "other tokens", "none")


class Seeded(SingleTurnAgentLoop):
    async def run(self, sampling_params, **kwargs):
        seed = f"{int(kwargs['index'])}/{kwargs['session_id']}"
        return await super().run(sampling_params | {"seed": seed}, **kwargs)


class Spoilt(Seeded):
    """Each step has one of `SPOILT_STEPS`. The rewards are made up, so that every step has advantages."""

    async def run(self, sampling_params, **kwargs):
        output = await super().run(sampling_params, **kwargs)
        fault = SPOILT_STEPS[min(int(kwargs["global_steps"]), len(SPOILT_STEPS)) - 1]
        is_first = kwargs["session_id"] == 0
        output.reward_score = math.nan if is_first and fault == "a NaN reward" else float(kwargs["session_id"])
        if fault == "filler":
            output.response_logprobs = [0.0] * len(output.response_ids)
        elif is_first and fault == "a NaN log-prob":
            output.response_logprobs = [math.nan, *output.response_logprobs[1:]]
        elif is_first and fault == "other tokens":
            output.response_ids = [output.response_ids[0] ^ 1, *output.response_ids[1:]]
        return output


class TwoSegments(SingleTurnAgentLoop):
    """A session of two training sequences. The last one's log-probs are so far off that it is rejected."""

    async def run(self, sampling_params, **kwargs):
        first, last = [await SingleTurnAgentLoop.run(self, sampling_params, **kwargs) for _ in range(2)]
        last.response_logprobs = [log_prob - 5 for log_prob in last.response_logprobs]
        return [first, last]


class Reencoding(SingleTurnAgentLoop):
    """The classic mistake: from step 3 on, the trainer gets the ids of the decoded text."""

    async def run(self, sampling_params, **kwargs):
        output = await super().run(sampling_params, **kwargs)
        if kwargs["global_steps"] < 3:
            return output
        text = self.tokenizer.decode(output.response_ids, skip_special_tokens=True)
        ids = self.tokenizer.encode(text) or output.response_ids
        output.response_ids, output.response_mask = ids, [1] * len(ids)
        output.response_logprobs = output.response_logprobs[: len(ids)]
        return output


class Staggered(SingleTurnAgentLoop):
    """Some prompts get long answers, which a weight update interrupts."""

    async def run(self, sampling_params, **kwargs):
        # veRL waits a second before it resumes a rollout. Without this, new ones would overtake it at every step.
        await asyncio.sleep(1)
        length = self.response_length if int(kwargs["index"]) % 2 else 4
        return await super().run(sampling_params | {"max_tokens": length, "ignore_eos": True}, **kwargs)
