"""The sources of layer problems, a file each. `base.py` has their interface."""
