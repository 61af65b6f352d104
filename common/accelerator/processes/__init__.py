"""From the launcher to one group of processes, and what keeps them together."""
