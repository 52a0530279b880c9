"""Readers of the files in which people keep operator data. `layouts.read` is the way in."""
