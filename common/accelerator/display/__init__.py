"""What a person sees: a run's first and last lines, and its report."""
