"""Turns each primitive into dispatches."""
