"""Reads the curves that other training loops logged. It needs no JAX.

`formats` reads each file into one tidy DataFrame of `run`, `step`, `name` and `value`, with the
help of `tidy`, `printed` and `cells`. `runs` decides which files belong to one run, and its arm and
order. `curves` makes each run's curve of the metric that `names` chooses. `branches` makes a test
of
those.
"""
