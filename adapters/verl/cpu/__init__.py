"""veRL on a CPU. Loaded only when `VERL_PLATFORM=cpu`."""
