"""The registry, and the built-in corrections, one file each. Importing them registers them."""

from tim_plugin.corrections import m2po, opsm, sequence_rejection, tis

# Their weights are finite and at least 0 by construction, so `weigh` does not check them.
BUILT_IN = (m2po.m2po, opsm.opsm, sequence_rejection.sequence_rejection, tis.tis)
