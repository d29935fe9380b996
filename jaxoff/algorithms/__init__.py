"""The methods, as functions from arrays to arrays.

Nothing here knows a family, a file or a device.
"""
