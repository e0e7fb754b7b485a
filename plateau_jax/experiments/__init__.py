"""What is trained: `Experiment`, its settings and the presets."""
