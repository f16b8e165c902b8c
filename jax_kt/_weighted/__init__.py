"""Coresets with unequal weights."""
