"""Comparing outputs with the model of their kernel."""
