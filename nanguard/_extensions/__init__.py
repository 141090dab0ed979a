"""Holds the features that listen to the core's events. ``_api/extensions.py`` says which of them are on."""
