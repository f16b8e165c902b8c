"""Command-line options, sampling, experiments and output that the notebooks share."""
