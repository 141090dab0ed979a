"""Counters, metrics, the console and the incident log."""
