# Reads the launch and the model, turns on all that applies, and prints what it leaves out and why.
auto: true
