"""The default method: kernel halving to a pool and to a candidate, and then swaps."""
