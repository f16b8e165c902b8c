"""`report` and `error_curve`: the errors of a coreset, as numbers, tables and plots."""
