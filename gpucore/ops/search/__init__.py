"""The ops of exact vector search."""
