"""Random conversations with a careless agent and an odd model, each checked against what the engine did."""

import json
import random
import re

from tests.proxy.scripted import ABORT, Talk, encode, fingerprints, log_prob, route, spell
from tests.proxy.styles import TOOLS, WORDS

STOP = "STOP"  # inside the token STOPPED


class Conversation:
    """`shown` mirrors `sent`, with each reply as the model should see it again."""

    def __init__(self, style, template, seed):
        self.style, self.tokenizer, self.rng = style, style.tokenizer, random.Random(seed)
        self.talk = Talk(self.tokenizer, template, context_length=100_000)
        self.tools = self.rng.choice([TOOLS, None])
        self.sent, self.shown, self.samples = [], [], []
        self.returned = []  # messages, with the tokens that have to come back unchanged
        self.baseline_is_wrong = False
        self.special = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    async def run(self):
        rng = self.rng
        if rng.random() < 0.3:
            self.add({"role": "system", "content": self.text()})
        self.speak("user")
        for _ in range(rng.randint(2, 5)):
            message, shown, ids = await self.turn()
            if rng.random() < 0.15:  # a retry
                continue
            self.add(message, shown)
            self.returned.append((message, ids))
            for call in message.get("tool_calls", ()):
                self.speak("tool", tool_call_id=call["id"])
            if "tool_calls" not in message:
                self.speak("user")
            if rng.random() < 0.3:
                self.meddle()
        self.check_record()

    def text(self):
        rng = self.rng
        edge = ["", "", "", " ", "\n", " \n\n", "\t"]
        return rng.choice(edge) + " ".join(rng.choices(WORDS, k=rng.randint(1, 6))) + rng.choice(edge)

    def add(self, message, shown=None):
        self.sent.append(message)
        self.shown.append(shown or dict(message))

    def speak(self, role, **fields):
        typed = self.tokenizer.decode([self.rng.choice(sorted(self.special))]) if self.rng.random() < 0.2 else ""
        self.add({"role": role, "content": self.text() + typed + self.text(), **fields})

    def meddle(self):
        rng, sent = self.rng, self.sent
        index = rng.randrange(len(sent))
        message, kind = sent[index], rng.choice(["edit", "edit", "compact", "branch"])
        if kind == "compact":
            summary = {"role": "user", "content": self.text()}
            sent[:index], self.shown[:index] = [summary], [dict(summary)]
        elif kind == "branch" and message["role"] in ("user", "tool"):
            del sent[index + 1 :], self.shown[index + 1 :]
        elif "tool_calls" not in message:
            old = message["content"].strip()
            new = rng.choice([old[: len(old) // 2], old[len(old) // 2 :], ""]) if message["role"] == "assistant" else ""
            # A part that is the whole of another reply would stand for that reply, with its stop string.
            new = new if len(new.strip()) > 12 else f"{self.text()}edited"
            sent[index] = {key: value for key, value in message.items() if key != "reasoning_content"} | {
                "content": new
            }
            self.shown[index] = dict(sent[index])

    def script(self):
        """What the model will say, as tokens."""
        rng, style = self.rng, self.style
        text = self.text() + f" {rng.randrange(10**9)}" + self.text()
        if self.tools and rng.random() < 0.5:
            text = style.call({"text": self.text().strip(), "times": rng.randrange(10**9)})
        if style.think == "" or (style.think and rng.random() < 0.6):
            text = f"{style.think}{self.text()}{rng.randrange(10**9)}\n</think>\n\n{text}"
        odd = rng.random() < 0.3
        return spell(self.tokenizer, text) if odd else [*encode(self.tokenizer, text), self.tokenizer.eos_token_id]

    async def turn(self):
        rng, engine, decode = self.rng, self.talk.engine, self.tokenizer.decode
        options = {"tools": self.tools, "n": rng.choice([1, 1, 1, 2]), "stop": rng.choice([None, None, STOP])}
        options["max_tokens"] = rng.randint(16, 40) if rng.random() < 0.15 else None
        expected = []
        for _ in range(options["n"]):
            ids = self.script()
            at = rng.randrange(1, len(ids)) if rng.random() < 0.15 else None
            engine.script.append(ids if at is None else [*ids[:at], ABORT, *ids[at:]])
            kept = ids[: options["max_tokens"]]
            if options["stop"]:
                kept = next((kept[:end] for end in range(len(kept)) if STOP in decode(kept[:end])), kept)
            expected.append((kept, at))
        first = len(engine.queries)
        versions = []
        generate = engine.generate

        async def noting(query):
            if query.prompt_ids == (engine.queries[first:] or [query])[0].prompt_ids:
                versions.append(engine.version)
            answer = await generate(query)
            if answer.finish == "abort" and options["stop"] and STOP in decode(answer.token_ids):
                engine.script.popleft()  # the proxy will not ask for the rest
            return answer

        engine.generate = noting
        choices = await self.talk.choices(self.sent, **options)
        engine.generate = generate
        prompt = engine.queries[first].prompt_ids
        self.check_prompt(prompt)
        for (ids, at), version in zip(expected, versions, strict=True):
            self.samples.append((prompt, ids, [version + (at is not None and i >= at) for i in range(len(ids))]))

        pick = rng.randrange(options["n"])
        message, ids = choices[pick]["message"], expected[pick][0]
        text = decode(ids).removesuffix(self.tokenizer.eos_token)
        assert options["stop"] is None or STOP not in (message["content"] or "")
        self.baseline_is_wrong |= self.reencoded(text) != prompt + ids[: len(ids) - (ids[-1] in self.special)]
        shown = {"role": "assistant", "content": text}
        if "reasoning_content" in message:
            reasoning, ended, answer = text.removeprefix("<think>").partition("</think>")
            shown["content"] = answer
            if rng.random() < 0.5:
                del message["reasoning_content"]
            else:
                shown["reasoning_content"] = reasoning
            ids = self.answer_tokens(expected[pick][0]) if ended else []
        if message["content"] and rng.random() < 0.3:
            message["content"] = message["content"].strip()
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(
                json.loads(call["function"]["arguments"]), indent=rng.choice([1, None])
            )
        return message, shown, ids

    def answer_tokens(self, ids):
        """Those that lie wholly after the answer's first letter."""
        texts = (self.tokenizer.decode(ids[:end]).partition("</think>")[2].strip() for end in range(len(ids)))
        return next((ids[end:] for end, text in enumerate(texts) if text and "\ufffd" not in text), [])

    def render(self, messages):
        return self.tokenizer.apply_chat_template(messages, self.tools, add_generation_prompt=True, tokenize=False)

    def reencoded(self, text):
        """What a trainer gets that is handed the conversation as text."""
        return self.tokenizer.encode(self.render(self.shown) + text, add_special_tokens=False)

    def check_prompt(self, prompt):
        """It reads as the template says, holds past replies as sampled, and no special token that a user typed."""

        def plain(text):
            return re.sub(r"\s|</?think>|Results:|\ufffd", "", text)  # `shown` has its calls as text

        whole = not any("\ufffd" in message["content"] for message in self.shown)
        if whole:  # some decoders garble the bytes around half a character
            assert plain(self.tokenizer.decode(prompt)) == plain(self.render(self.shown))
        defused = [m | {"content": "x"} if m["role"] in ("user", "tool") else m for m in self.shown]
        wanted = self.tokenizer.encode(self.render(defused), add_special_tokens=False)
        assert [t for t in prompt if t in self.special] == [t for t in wanted if t in self.special]
        spelled = "".join(map(chr, prompt))
        for message, ids in self.returned:
            if any(message is sent for sent in self.sent):
                assert "".join(map(chr, ids)) in spelled

    def check_record(self):
        """Each sampled token is trained exactly once, after the very tokens that the engine had."""
        wanted, got, routes = [], [], {}
        for prompt, ids, versions in self.samples:
            marks = fingerprints(prompt + ids)
            for index, version in enumerate(versions, len(prompt)):
                wanted.append((marks[index], version, log_prob(marks[index], version)))
            for index, mark in enumerate(marks[:-1]):
                routes.setdefault(mark, []).append(route(mark, versions[max(index + 1 - len(prompt), 0)]))
        for trajectory in self.talk.session.trajectories():
            marks, rows = fingerprints(trajectory.token_ids), trajectory.routes.tolist()
            assert rows[-1] == [[-1, -1]]
            assert all(row in routes[mark] for mark, row in zip(marks[:-1], rows, strict=False))
            for index, sampled in enumerate(trajectory.mask):
                version, value = trajectory.weight_versions[index], trajectory.rollout_log_probs[index]
                if sampled:
                    got.append((marks[index], version, value))
                    assert rows[index - 1] == route(marks[index - 1], version)
                else:
                    assert (version, value) == (None, 0)
        assert sorted(got) == sorted(wanted)
