"""Reads images with masks."""
