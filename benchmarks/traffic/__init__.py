"""Requests whose shapes are drawn at random, each of which runs once."""
