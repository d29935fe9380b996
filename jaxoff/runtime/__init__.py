"""Where weights and activations wait, and the walks that bring them to the device."""
