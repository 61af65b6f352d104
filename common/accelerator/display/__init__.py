"""What a person sees: progress, summaries and the report."""
