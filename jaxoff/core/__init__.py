"""Errors, events, sizes and settings.

The command imports these before JAX, so only `filemap` loads it.
"""
