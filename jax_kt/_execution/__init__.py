"""Samples that come in chunks, shards or a stream."""
