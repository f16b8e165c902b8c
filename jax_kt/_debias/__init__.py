"""Convert scores to weights under which a sample represents their density, and check the result."""
