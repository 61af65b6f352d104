"""Reads labelled images."""
