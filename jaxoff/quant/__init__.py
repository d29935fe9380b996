"""Pure numerics: packing, grids, the quantized array and the layer solver."""
