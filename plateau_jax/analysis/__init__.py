"""From curves to results, as pure functions. Nothing here imports JAX or opens a file."""
