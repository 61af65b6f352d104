"""One object for each lifetime: what was prepared, the run, an epoch, an evaluation."""
