"""A job's spec, its starts and baselines, and running it on the engine."""
