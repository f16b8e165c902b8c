"""`save` and `load`: a versioned file format for coresets, streams and estimates."""
