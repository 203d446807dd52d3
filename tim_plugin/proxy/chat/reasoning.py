"""Think tags in text."""

THINK, END_THINK = "<think>", "</think>"


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning, and the answer after it."""
    reasoning, _, answer = text.partition(END_THINK)
    return reasoning.lstrip().removeprefix(THINK).strip(), answer.lstrip()


def split_opening(text: str) -> tuple[str, str]:
    """`text` before its last run of whitespace and think tags, and that run."""
    head = text.rstrip()
    while head.endswith((THINK, END_THINK)):
        head = head[: head.rindex("<")].rstrip()
    return head, text[len(head) :]
