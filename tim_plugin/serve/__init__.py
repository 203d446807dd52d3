"""A stock Hugging Face model on the exact kernels, as an engine runs it: flat tokens, a paged cache, several ranks."""
