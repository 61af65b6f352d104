"""The run's folder: what made the run, its log and its results."""
