"""Estimates with error bars, from the values of a function at a few draws."""
