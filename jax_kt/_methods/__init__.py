"""Ways to choose a coreset of equal weights."""
