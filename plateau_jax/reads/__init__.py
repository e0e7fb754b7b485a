"""Reads a circuit in one set of weights. The arithmetic is NumPy's, whatever runs the model.

model        the contract: run the model, record its attention, and force one layer's
quiz         finds the questions in a task's rows
lookup       the post's two reads, the match and the copy path, and their controls
heads        each head's previous-token and induction score
jax_model    the contract for a JAX model
torch_model  the contract for a PyTorch model
"""
