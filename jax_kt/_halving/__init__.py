"""Kernel halving, KT-split and KT-swap."""
