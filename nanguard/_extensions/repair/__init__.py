"""Prevents the next bad step once the cause of one is proved.

``search`` finds the field that a cause came in, ``records`` tells harmful records from unlucky ones, and
``state`` stores the repairs. ``rows`` replaces bad rows and harmful records as a loader delivers them, in the
``passes`` that are trained on, unless they belong ``together``. ``repairer`` drives them all, and keeps
modules in float32.
"""
