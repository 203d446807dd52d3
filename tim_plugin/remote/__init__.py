"""Talking to vLLM and SGLang over HTTP."""
