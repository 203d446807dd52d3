"""The check of a weight sync: a fingerprint of each side, and their comparison.

A fingerprint is sums of a 32-bit hash of each element, so several errors in one tensor can cancel by chance.

These stay unverified, and raise no alarm:
- uneven shards of a fused tensor, such as KV heads that are copied over 3 or 32 ranks;
- padding after the split with any value but 0, ±1, -inf or the type's lowest;
- tensors that an engine keeps outside its modules, in a closure, a global or a kernel's object;
- a derived copy that lags one sync behind, since the engine may rebuild it in its next forward pass;
- FP8 codes or scales that have never been equal in a tensor of their kind, since DeepGEMM quantises them again.

The sums that tell ranks apart are kept for up to 16 groups of a layer's experts. Where a rank holds part of a group, a
finding names all ranks that share it.
"""
