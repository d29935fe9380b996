"""From a `Config` to a `Spec`: grids, samples and the method; and memory and time."""
