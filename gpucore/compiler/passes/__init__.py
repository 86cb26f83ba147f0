"""Rewrites of the typed tree, which all emitters share."""
