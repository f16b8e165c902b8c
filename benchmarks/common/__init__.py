"""Inputs, error measures, timers and table output that the benchmark sections share."""
