"""Prevents the next bad step once the cause of one is proved, for ``repair=True``.

``search`` turns a cause into a repair, and ``state`` stores the repairs. ``rows`` replaces bad rows and
harmful records as a loader delivers them. ``repairer`` drives all three, and keeps modules in float32.
"""
