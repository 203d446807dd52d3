"""A regular package, or the `tests` package that one of veRL's dependencies installs would take its place."""
