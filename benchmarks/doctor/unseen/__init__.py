"""A blind test of `tim doctor`: faults from public bug reports, planted in pretrained models.

    python -m benchmarks.doctor.unseen plant DIR
    python -m benchmarks.doctor.unseen score DIR [--only NAME ...]

Planting imports nothing from `tim_plugin` or from the other benchmarks. The cases are model-labelled: a language model
chose the reports, planted them, and wrote each one's side and right causes before any doctor had seen it. Each fault is
the report's mechanism in a small model, and not a run of the project that the report is about.
"""
