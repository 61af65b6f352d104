"""A module of the user's in which no loop runs."""

counter = 0
