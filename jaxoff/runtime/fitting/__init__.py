"""The walks that feed the algorithms: they hold the activations and the devices, and the algorithms
see arrays.
"""
