"""Turns declared kernel sets into code objects and the registry's manifest."""
