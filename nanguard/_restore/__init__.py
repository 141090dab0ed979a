"""Put back what a bad step has changed."""
