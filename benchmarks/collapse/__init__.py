"""Does mismatch alone wreck a run, and what rescues it? The experiment of arXiv 2605.14220, at the scale of a CPU.

The task, the models and the thresholds differ from the paper's, whose configurations are taken from a summary. Within a
seed, every arm has the same starting model and prompts. The setting was chosen on seeds 0 and 1 so that the uncorrected
run degrades. GRPO's learning rate is lower, since at REINFORCE's even `exact` did not learn on seed 101. A rejection
threshold is set to drop a tenth of the starting model's rows. Another processor rounds differently, and gives other
curves from the same seeds.
"""
