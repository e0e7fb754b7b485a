"""Reading the curves that other training loops logged. It needs no JAX.

`files` loads a file as a table, and `layouts` splits the table into runs. `reader` groups the runs
into branches. `series` turns each branch into a curve, and `histories` compares the curves.
"""
