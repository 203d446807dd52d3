"""The check of a weight sync: a fingerprint of each side, and their comparison."""
