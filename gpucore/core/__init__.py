"""Devices, memory, element types and errors: the policy that every backend shares."""
