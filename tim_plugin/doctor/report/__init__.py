"""A diagnosis or a calibration, for a terminal or a browser."""
