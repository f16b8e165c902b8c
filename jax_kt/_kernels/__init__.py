"""Kernel formulas and their fast tile forms."""
