"""How a family describes itself to mlx-lm. `formats/mlx/` reads and writes by that."""
