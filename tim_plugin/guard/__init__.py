"""The live checks of each weight sync and each batch."""
