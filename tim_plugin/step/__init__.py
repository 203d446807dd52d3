"""One batch in, weights and numbers out: `correct`, the metrics, and what earns a warning."""
