"""Folders for MLX, on Apple's computers. `format.py` says what they hold, and leads to the rest."""

from jaxoff.formats.mlx.format import MLX

__all__ = ["MLX"]
