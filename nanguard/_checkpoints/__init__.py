"""Reads checkpoint files a piece at a time, runs none of their code, and says which are poisoned."""
