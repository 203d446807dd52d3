"""Explains a mismatch: capture files, hypotheses, reports, calibration and the live guard."""
