"""Run one of mlx-lm's quantizers on token ids, with the token tables at the layers' width.

On a CPU, MLX is only fast in float32 and with another BLAS than its own: preload OpenBLAS. So the
learned quantizers compute in float32 here, and their results are stored in the model's dtype.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
from mlx_lm import convert, utils
from mlx_lm.quant import awq, dwq, gptq

GROUP_SIZE = 64
_HELD_OUT = 2  # samples, on which DWQ reports its loss


def run_gptq(model: nn.Module, tokens: np.ndarray, args: argparse.Namespace) -> None:
    gptq.gptq_quantize(model, mx.array(tokens), args.bits, GROUP_SIZE, args.bits, GROUP_SIZE)


def run_awq(model: nn.Module, tokens: np.ndarray, args: argparse.Namespace) -> None:
    settings = awq.AWQ_MODEL_CONFIGS[model.model_type]
    grids = (GROUP_SIZE, args.bits, GROUP_SIZE, args.bits)
    awq.awq_quantize(model, mx.array(tokens), settings, *grids, n_grid=args.tried)


def run_dwq(model: nn.Module, tokens: np.ndarray, args: argparse.Namespace) -> None:
    teacher = copy.deepcopy(model)
    nn.quantize(model, GROUP_SIZE, args.bits)
    rows = [(row.tolist(), 0) for row in tokens]
    optimizer = mlx.optimizers.Adam(args.rate, bias_correction=True)
    dwq.dwq_quantize(
        model,
        lambda batch, index, split: teacher(batch),
        optimizer,
        rows[_HELD_OUT:] * args.epochs,
        rows[:_HELD_OUT],
        batch_size=1,
        max_seq_length=tokens.shape[1],
        seed=0,
        dtype=mx.float32,
    )


def multiply_by_blas(stored: mx.Dtype) -> None:
    """MLX's own quantized product takes no BLAS. The scales are rounded as they will be stored."""

    def weight_of(layer: Any) -> mx.array:
        ones = mx.ones(layer.scales.shape)
        codes = mx.dequantize(layer.weight, ones, 0 * ones, layer.group_size, layer.bits)
        codes = mx.stop_gradient(codes).reshape(*ones.shape, -1)
        scales, biases = (x.astype(stored).astype(mx.float32) for x in (layer.scales, layer.biases))
        return (codes * scales[..., None] + biases[..., None]).flatten(-2)

    def product(layer: Any, x: mx.array) -> mx.array:
        return x @ weight_of(layer).T + layer.get("bias", 0)

    nn.QuantizedLinear.__call__ = product
    nn.QuantizedEmbedding.as_linear = product


def main() -> None:
    learned = {"gptq": run_gptq, "awq": run_awq, "dwq": run_dwq}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=["convert", *learned])
    parser.add_argument("model", help="a folder")
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", required=True)
    parser.add_argument("--bits", type=int, required=True)
    parser.add_argument("--tried", type=int, default=20, help="AWQ's scalings and clippings")
    parser.add_argument("--rate", type=float, default=1e-6, help="DWQ's")
    parser.add_argument("--epochs", type=int, default=1, help="DWQ's")
    args = parser.parse_args()
    if args.tool == "convert":
        convert(args.model, args.out, quantize=True, q_group_size=GROUP_SIZE, q_bits=args.bits)
        return
    model, tokenizer, config = utils.load(args.model, return_config=True)
    stored = model.model.norm.weight.dtype
    model.set_dtype(mx.float32)
    multiply_by_blas(stored)
    learned[args.tool](model, np.load(args.data), args)
    model.set_dtype(stored)
    config["quantization"] = {"group_size": GROUP_SIZE, "bits": args.bits}
    utils.save(args.out, args.model, model, tokenizer, config)


if __name__ == "__main__":
    main()
