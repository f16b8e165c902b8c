"""Weighted points, and short summaries that represent many of them."""
