"""Where weights and activations wait, how they reach the device, and the walk along a model's stages."""
