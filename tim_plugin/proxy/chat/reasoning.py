"""The tags between which a model reasons."""

import re
from dataclasses import dataclass

# In formats with channels, reasoning is a message of its own, so it ends with the header of the next.
# Each row has what tells the format in a template's source, and then its two tags.
_FORMATS = (
    ("<|channel|>analysis", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    ("to=self", "to=self<|message|>", "<|eom|><|start|>assistant"),
    ("<|content_thinking|>", "<|content_thinking|>", "<|end_message|><|message_model|>"),
    ("<|begin|>assistant", "<|think|>", "<|end|><|begin|>assistant"),
    ("<|end_of_msg|>", "<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    ("<|channel>thought", "<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_prefix|>", "<|inner_suffix|>"),
    ("Here are my reasoning steps:", "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    ("[THINK]", "[THINK]", "[/THINK]"),
)
_THINK_TAG = re.compile(r"</?((?:\w+[:|])?think(?::\w+)?)>")


@dataclass(frozen=True)
class Think:
    open: str = "<think>"
    close: str = "</think>"

    def split(self, text: str) -> tuple[str, str]:
        """Returns the reasoning, and the answer after it."""
        reasoning, _, answer = text.partition(self.close)
        return reasoning.lstrip().removeprefix(self.open).strip(), answer.lstrip()

    def split_opening(self, text: str) -> tuple[str, str]:
        """Returns `text` before its last run of whitespace and tags, and that run."""
        head = text.rstrip()
        while head.endswith((self.open, self.close)):
            head = head.removesuffix(self.close if head.endswith(self.close) else self.open).rstrip()
        return head, text[len(head) :]

    def skip_opening(self, text: str) -> str:
        """Returns `text` after its first run of whitespace and tags."""
        text = text.lstrip()
        while text.startswith((self.open, self.close)):
            text = text.removeprefix(self.close if text.startswith(self.close) else self.open).lstrip()
        return text

    def is_open(self, opening: str) -> bool:
        return opening.rstrip().endswith(self.open)


def find_think(source: str, prompt: str) -> Think | None:
    """Finds them from a template's source, and a generation prompt that it wrote."""
    if "<|content_thinking|>" in source and prompt.endswith("<|end_message|>"):  # the model writes its header itself
        return Think("<|message_model|><|content_thinking|>", "<|end_message|>")
    for sign, *tags in _FORMATS:
        if sign in source:
            return Think(*tags)
    found = _THINK_TAG.search(prompt) or _THINK_TAG.search(source)
    return Think(f"<{found[1]}>", f"</{found[1]}>") if found else None
