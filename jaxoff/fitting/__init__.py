"""Measuring a model and fitting it to its grids, as a `Spec` says."""
