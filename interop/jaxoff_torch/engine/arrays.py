"""Activations between PyTorch and JAX, in few enough shapes that JAX seldom compiles."""

from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxoff.parallel.submesh import working_device

_STEP = 256  # rows


def torch_device() -> torch.device:
    """JAX's card, if PyTorch can use it too."""
    device = working_device()
    if device.platform == "gpu" and torch.cuda.is_available():
        return torch.device("cuda", device.local_hardware_id)
    return torch.device("cpu")


def limit_card(share: float) -> None:
    """Keep PyTorch within that share of the card. It holds for the whole process."""
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(share)


def to_jax(rows: torch.Tensor, count: int) -> jax.Array:
    """[tokens, width], filled up with zeros to `count` rows.

    It may share the tensor's memory, so whatever reads it must end before the model goes on.
    """
    rows = rows.detach().float()
    if len(rows) < count:
        rows = torch.cat([rows, rows.new_zeros(count - len(rows), rows.shape[1])])
    if rows.is_cuda == (working_device().platform != "cpu"):
        array = jnp.from_dlpack(rows.contiguous())
    else:
        array = rows.clone().numpy()
    return jax.device_put(array, working_device())


def to_torch(array: jax.Array, device: torch.device) -> torch.Tensor:
    """It may share the array's memory, so it must not be written to."""
    if (working_device().platform == "cpu") == (device.type == "cpu"):
        return torch.from_dlpack(array.block_until_ready())
    return torch.from_numpy(np.array(array)).to(device)


def usual_count(rows: int) -> int:
    """The number of rows to fill up to: a power of 4, or a multiple of the step."""
    if rows > _STEP:
        return -(-rows // _STEP) * _STEP
    return next(4**power for power in range(5) if 4**power >= rows)


def in_runs(
    batches: Iterable[tuple[torch.Tensor, ...]], size: int
) -> Iterator[tuple[torch.Tensor, ...]]:
    """The same rows, `size` at a time but for the last. A batch's tensors have equally many.

    Nothing of a batch's own memory is held once the next is asked for.
    """
    waiting: list[tuple[torch.Tensor, ...]] = []
    count = 0
    for batch in batches:
        count += len(batch[0])
        if count < size:
            waiting.append(tuple(each.clone() for each in batch))
            continue
        joined = _joined([*waiting, batch])
        for start in range(0, count - size + 1, size):
            yield tuple(each[start : start + size] for each in joined)
        count %= size
        waiting = [tuple(each[-count:].clone() for each in joined)] if count else []
    if count:
        yield _joined(waiting)


def _joined(batches: list[tuple[torch.Tensor, ...]]) -> tuple[torch.Tensor, ...]:
    if len(batches) == 1:
        return batches[0]
    return tuple(torch.cat(parts) for parts in zip(*batches, strict=True))
