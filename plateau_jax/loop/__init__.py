"""A user's own training loop as a source of curves. Nothing here imports JAX or PyTorch.

| Module | Holds |
|---|---|
| `plan` | The checked arguments of `branch_loop`. |
| `branch` | `Branch`, which the user's loop iterates over and reports to. |
| `protocol` | Which branch runs next, by which rules, and the `Source` for `conclude`. |
| `mistakes` | What a branch's evaluations show to be wrong with the loop. |
| `runner` | Calls the user's function for one branch, and keeps its curve. |
| `reruns` | Whether the loop repeats itself, and turns its fixes off. |
| `kept` | Whether an earlier call's branches still count. |
| `edits` | The hash of the user's code, which `kept` goes by. |
"""
