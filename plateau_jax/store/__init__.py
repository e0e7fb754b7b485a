"""Our own files: run folders, and the JSON in them. Nothing here imports JAX."""
