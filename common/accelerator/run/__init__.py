"""One object for each lifetime: the run, an epoch, an evaluation."""
