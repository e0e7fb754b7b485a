"""Reading the curves that other training loops logged. It needs no JAX.

`files` loads a file as a table, and `layouts` splits the table into runs. `paths` and `loggers` say
which files are one run's, and `reader` groups the runs into branches. `series` turns each branch
into a curve of the metric that `metrics` chooses. `goals` finds that metric's levels, and
`histories` compares the curves.
"""
