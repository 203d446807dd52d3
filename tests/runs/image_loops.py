"""veRL's single-turn loop, which spoils one side's images in the first rollout of some prompts.

$IMAGE_FAULTS has, for each step, the side or `none`. The step's first prompts get one of `FAULTS` each.
Under `processor`, the engine gets the right images, and other settings to process them with.
"""

import os
from types import SimpleNamespace

from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

FAULTS = (
    lambda images: images[:1],
    lambda images: [images[0].resize((2 * images[0].width, 2 * images[0].height)), images[1]],
    lambda images: images[::-1],
)


class SpoiltImages(SingleTurnAgentLoop):
    async def ct_build_initial_tokens(self, *args, **kwargs):
        """With a first word that is spelt letter by letter, as a sampled one may be."""
        first, word, *rest = await super().ct_build_initial_tokens(*args, **kwargs)
        letters = self.tokenizer.convert_tokens_to_ids(list(self.tokenizer.convert_ids_to_tokens(word)))
        assert len(letters) > 1
        return [first, *letters, *rest]

    async def run(self, sampling_params, **kwargs):
        sides = dict(enumerate(os.environ["IMAGE_FAULTS"].split(), 1))
        place = int(kwargs["index"]) % self.config.data.train_batch_size
        side = sides.get(int(kwargs["global_steps"])) if kwargs["session_id"] == 0 and place < len(FAULTS) else None
        client = self.server_manager

        async def generate(image_data, **request):
            if side == "processor":
                request["mm_processor_kwargs"] = {"size": {"shortest_edge": 16 * 16, "longest_edge": 16 * 16}}
            return await client.generate(
                image_data=FAULTS[place](image_data) if side == "engine" else image_data, **request
            )

        if side in ("engine", "processor"):
            self.server_manager = SimpleNamespace(generate=generate)
        output = await super().run(sampling_params, **kwargs)
        if side == "trainer":
            output.multi_modal_data = {"images": FAULTS[place](output.multi_modal_data["images"])}
        return output
