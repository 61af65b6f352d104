"""The state of a script, and the checkpoints that hold it."""
