"""Tuned implementations of the ops that models spend their time in."""
