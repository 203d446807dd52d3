"""Hugging Face models: loading one, finding its parts, and its precision."""
