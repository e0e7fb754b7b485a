"""Is a run stuck, and which half of its lookup is slow? It needs no JAX and reads no files."""
