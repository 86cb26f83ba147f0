"""Turns a conversation into a prompt, and the tokens of its reply into reasoning, text and tool calls."""
