# Measure the mismatch and check the tokens, with no correction and no repair.
repair: false
