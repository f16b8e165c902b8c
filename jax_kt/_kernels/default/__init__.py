"""The default kernel, and how it is fitted to a pilot sample."""
