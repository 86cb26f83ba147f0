"""What an op is, how a call finds its implementation, and how implementations are checked."""
