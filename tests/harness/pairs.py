"""Chooses few combinations of three parameters, in which any two of their values still meet."""


def by_pairs(longest, second, shortest):
    """A Latin square: each pair of the first two lists, with the third list's values in turn."""
    longest, second, shortest = list(longest), list(second), list(shortest)
    assert len(longest) >= len(second) >= len(shortest)
    return [
        (one, other, shortest[(row + column) % len(shortest)])
        for row, one in enumerate(longest)
        for column, other in enumerate(second)
    ]
