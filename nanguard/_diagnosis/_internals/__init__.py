"""Holds the uses of torch's private names that only diagnosis needs. A missing one costs only a cause."""
