"""The names that the plugin adds to veRL's data and config."""

# The built-in engine, as `rollout.name`.
BUILT_IN = "tim"
# The launcher leaves an interpolation of this name in the config. Where the entry point did not load, resolving it
# fails with the name, instead of the run going on uncorrected.
PRESENCE_CHECK = "install_tim_plugin_on_every_node"
# In a trajectory's `extra_fields`, as text, which passes through every transport unchanged.
TRACE_FIELD = "tim_trace"
SETS_FIELD = "tim_sets"
TOP_FIELD = "tim_top"
# In an engine's answer: what it made of a prompt with images.
PROMPT_FIELD = "tim_prompt"
# Under score centering: the `loss_mode`, and the parts of a `Centre` in a backend's output.
CENTERED_LOSS = "tim_score_centering"
CENTRE_FIELDS = ("tim_centre_term", "tim_centre_norm", "tim_centre_top_mass")
# In a training batch: the weights so far, and each row's place in the whole batch.
WEIGHTS_FIELD = "tim_weights"
ROW_FIELD = "tim_row"
# veRL's own name for a batch's routes. While they are still in the queue, a rank has its rows' numbers in their place.
ROUTES_FIELD = "routed_experts"
QUEUED_ROW_FIELD = "tim_queued_row"
# In a micro-batch on the device: a few of its fields, still on the host.
HOST_ROWS_FIELD = "tim_host_rows"
# Among a training batch's settings, as JSON: what an `auto` threshold knows of the earlier updates.
BASELINES_FIELD = "tim_baselines"
# Among a recompute's settings: asks each rank to weigh its own rows, and gives the version of the trainer's weights.
SHARD_REQUEST_FIELD = "tim_weigh_shard"
