# Measure the mismatch and check the tokens, with no correction.
{}
