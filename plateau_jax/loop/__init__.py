"""A user's own training loop as a source of curves. Nothing here imports JAX or PyTorch.

| Module | Holds |
|---|---|
| `plan` | The checked arguments of `branch_loop`. |
| `branch` | `Branch`, which the user's loop iterates over and reports to. |
| `protocol` | Which branches are still to run, by which rules, and the `Source` for `conclude`. |
| `mistakes` | What a branch's evaluations show to be wrong with the loop. |
| `runner` | Calls the user's function for one branch, and keeps its curve. |
| `reruns` | Whether the loop repeats itself, and turns its fixes off. |
| `sharing` | Several processes that take turns at one test's branches. |
| `ranks` | The ranks of `torchrun`, which run each branch together. |
| `kept` | Whether an earlier call's branches still count. |
"""
