"""Kernel matrices in tiles, and products with them."""
