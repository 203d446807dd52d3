"""The built-in corrections, one file each. Importing them registers them."""

from tim_plugin.corrections import m2po, opsm, sequence_rejection, tis

__all__ = ["m2po", "opsm", "sequence_rejection", "tis"]
