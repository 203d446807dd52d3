"""What is known of a gap: captures, the run's record, rescoring and live experiments. None of it is a verdict."""
