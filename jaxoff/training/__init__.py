"""Fitting one block. Nothing here knows a model family, a file or a device."""
