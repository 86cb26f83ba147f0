"""Holds a reply to a JSON schema, a regular expression or the parameters of tools."""
