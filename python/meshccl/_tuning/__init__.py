"""Measuring which algorithm is fastest here, and the file that keeps the answer."""
