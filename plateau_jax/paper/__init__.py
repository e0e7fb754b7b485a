"""The post's experiments and claims, as data. Nothing here trains, or needs JAX."""
