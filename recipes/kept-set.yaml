# Under top-p or top-k: both sides normalise over the tokens that the engine kept.
sampling_replay: kept_set
