"""Models: the built-in transformer, and adapters for a user's own."""
