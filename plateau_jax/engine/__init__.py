"""The training loop, from the inside out.

gating       applies a branch's levers, each only while it is on
scoring      computes the loss, its gradient and the evaluation metrics
step         trains one branch for one update, as a pure function
advance      loops the step, batches branches with `vmap`, and shards them over devices
program      compiles all of that once, for a list of branches
runner       calls the program from the host, logs the metrics, and saves
checkpoints  writes and reads the saves
stopping     tells the runner when to save and stop early
"""
