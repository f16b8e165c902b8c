"""`two_sample_test`: compress, then test (Domingo-Enrich, Dwivedi and Mackey, arXiv 2301.05974)."""
