"""Tasks: the rows of tokens that a model is trained and evaluated on."""
