"""A released path, kept as an alias. Nothing in the package imports it."""

from tim_plugin.doctor.calibrate.yardstick import format_ranking, rank_corrections

__all__ = ["format_ranking", "rank_corrections"]
