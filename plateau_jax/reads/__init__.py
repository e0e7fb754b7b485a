"""The reads of a checkpoint: which part of the lookup works, and which is missing."""
