"""Between messages and token ids: templates, reasoning and tool calls."""
