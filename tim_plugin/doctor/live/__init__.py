"""Diagnosis inside a running job, with the engine and the trainer that it already holds.

The engine scores each row by prefill and decodes a few tokens, while hooks record each layer's attention and MLP. The
trainer scores the rows alone, in a batch, with dropout, with and without routes, and under noise as large as rounding,
which sets the scale for the rest. The head is then applied anew to both sides' hidden states. Where a module differs,
the side at fault is the one that departs from transformers' plain code.
"""
