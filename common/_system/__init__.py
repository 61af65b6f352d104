"""What both the runs and the readers need from the machine and the terminal."""
