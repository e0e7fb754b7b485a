"""Did an arm help? The rules of a verdict, for every source of curves. No JAX, and no files.

`docs/method.md` states the rules for one branch, and `docs/statistics.md` those for an arm.

| Module | Holds |
|---|---|
| `curves`, `metric`, `rules`, `results` | The inputs and the outputs. |
| `source` | A test's curves, with the facts that curves do not show. |
| `branch` | One branch: its takeoff, its final value, and whether it kept the skill. |
| `legs` | How long one branch trains. |
| `validity` | Duplicate runs, doses, and whether the controls were stuck. |
| `rank_sum`, `speedup`, `waits` | The exact tests and the confidence interval. |
| `comparison` | One arm against its controls, and the outcome. |
| `looks` | Holm's method over the arms, and the looks of a test across seeds. |
| `conclude` | The whole result, and which branches of a running test are still needed. |
"""
