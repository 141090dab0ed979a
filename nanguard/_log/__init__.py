"""Counts, prints and logs what has happened."""
