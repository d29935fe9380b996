"""The weights that a model in vLLM stands for, decoded from what its loaders have put in it."""

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
_FP8_BLOCK = 128
_TOLERANCE = 2**-7  # The dense weights are rounded to bfloat16, and so may the scales be.
_STACKED_EXPERTS = {"w13_weight": 2, "w2_weight": 1}  # How many layers each one joins.


def first_difference(packed: torch.nn.Module, dense: torch.nn.Module) -> str | None:
    """The first parameter of `dense` for which `packed` holds other values."""
    for name, expected in dense.named_parameters():
        path, _, part = name.rpartition(".")
        module = packed.get_submodule(path)
        if part in _STACKED_EXPERTS:
            actual = _experts(module, part, expected.shape)
        else:
            actual = _decoded(dict(module.named_parameters(recurse=False)), part, expected.shape)
        if not torch.allclose(actual.float(), expected.float(), rtol=_TOLERANCE, atol=0):
            return name
    return None


def _experts(module: torch.nn.Module, part: str, shape: torch.Size) -> torch.Tensor:
    stacks = {name: each for name, each in module.named_parameters() if name.startswith(part)}
    padded = shape[1:]
    if (words := stacks.get(f"{part}_packed")) is not None and words.dtype == torch.uint8:
        padded = torch.Size((words.shape[1], 2 * words.shape[2]))  # FP4 is padded to whole tiles.
    experts = []
    for index in range(shape[0]):
        tensors = {name: stack[index] for name, stack in stacks.items()}
        experts.append(_decoded(tensors, part, padded))
    layers = torch.stack(experts).chunk(_STACKED_EXPERTS[part], dim=1)
    return torch.cat([each[:, : shape[1] // len(layers), : shape[2]] for each in layers], dim=1)


def _decoded(tensors: dict[str, torch.Tensor], part: str, shape: torch.Size) -> torch.Tensor:
    """The parameter `part`, which is [outputs, inputs] if it is quantized."""
    if part == "weight" and "qweight" in tensors:
        codes = _unpacked(tensors["qweight"].T, shape[1])
        middle = 2 ** (_width(tensors["qweight"].T, shape[1]) - 1)
        return (codes - middle) * _spread(tensors["scales"].T, shape)
    if f"{part}_scale" not in tensors:
        return tensors[part]
    scales = tensors[f"{part}_scale"]
    if scales.dtype == torch.uint8:
        scales = 2.0 ** (scales.float() - 127)
    if f"{part}_global_scale" in tensors:
        # vLLM keeps one of the layers' scales for all that it fuses.
        scales = scales.float() / tensors[f"{part}_global_scale"].max()
    return _points(tensors, part, shape) * _spread(scales, shape)


def _points(tensors: dict[str, torch.Tensor], part: str, shape: torch.Size) -> torch.Tensor:
    """The weights before their scales."""
    words = tensors.get(f"{part}_packed", tensors.get(part))
    if words.dtype in (torch.int8, torch.float8_e4m3fn):
        return words.float()
    codes = _unpacked(words, shape[1])
    if words.dtype == torch.uint8:
        return _E2M1[codes]
    if f"{part}_zero_point" not in tensors:
        return codes - 2 ** (_width(words, shape[1]) - 1)
    zero_points = _unpacked(tensors[f"{part}_zero_point"].T, shape[0]).T
    return codes - _spread(zero_points, shape)


def _width(words: torch.Tensor, count: int) -> int:
    return 8 * words.element_size() * words.shape[1] // count


def _unpacked(words: torch.Tensor, count: int) -> torch.Tensor:
    """Each row is a little-endian stream of `count` codes."""
    width = _width(words, count)
    octets = words.flatten().view(torch.uint8)
    bits = (octets[:, None] >> torch.arange(8)) & 1
    bits = bits.reshape(len(words), -1)[:, : count * width]
    return (bits.reshape(len(words), count, width) << torch.arange(width)).sum(-1)


def _spread(values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """From one value for each group or block to one for each weight."""
    values = values.float()
    for axis, size in enumerate(shape):
        if values.shape[axis] > 1:
            run = size // values.shape[axis]
            if size % values.shape[axis]:
                run = _FP8_BLOCK  # Only there may the last one be short.
            values = values.repeat_interleave(run, axis).narrow(axis, 0, size)
    return values
