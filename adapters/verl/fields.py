"""The fields that the plugin adds to veRL's data."""

# In a trajectory's `extra_fields`, as JSON, which passes through every transport unchanged.
TRACE_FIELD = "tim_trace"
SETS_FIELD = "tim_sets"
# In a training batch: the weights so far, and each row's place in the whole batch.
WEIGHTS_FIELD = "tim_weights"
ROW_FIELD = "tim_row"
