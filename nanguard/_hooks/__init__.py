"""See the loop, and hold the update."""
