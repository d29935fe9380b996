"""vLLM's own config and weight loaders, for an NVIDIA card that is not there.

Its Python code chooses each layer's scheme and kernel as it would on the card, and loads the
weights onto the CPU. Its compiled kernels are left out, so nothing is repacked or multiplied.
"""

import importlib
import logging
import os
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import torch

_KERNELS = (
    "vllm._C_stable_libtorch",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
    "humming.ops",
    "humming.device",
    "cutlass",
    "quack",
    "flashinfer",
    "flashinfer_cubin",
    "cuda",
)


class _AbsentKernels(MetaPathFinder, Loader):
    """It imports a mock for each of `_KERNELS`, and for every module below them."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if any(f"{name}.".startswith(f"{package}.") for package in _KERNELS):
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        mock = MagicMock()
        module.__getattr__ = lambda name: getattr(mock, name)


def start(capability: tuple[int, int], scratch: Path) -> None:
    """Import vLLM for a card of this compute capability. It reaches no other host."""
    os.environ.update(
        HF_HUB_OFFLINE="1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
        VLLM_CACHE_ROOT=str(scratch / "cache"),
    )
    logging.disable(logging.ERROR)
    _leave_out_kernels()
    _pose_as_card(capability)
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.model_executor.models import registry
    from vllm.triton_utils import triton

    triton.Config = MagicMock()
    # It asks the card for a buffer.
    flashinfer = importlib.import_module("vllm.v1.attention.backends.flashinfer")
    flashinfer._get_multi_ctas_kv_counter_buffer = MagicMock()
    # Another process would miss the kernels.
    registry._run_in_subprocess = lambda inspect: inspect()
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        init_distributed_environment(1, 0, (scratch / "store").as_uri(), 0, "gloo")
        initialize_model_parallel(1, 1)


def load(folder: Path) -> torch.nn.Module:
    """The language model in `folder`, with its weights as vLLM holds them before it repacks."""
    from vllm.config import (
        DeviceConfig,
        LoadConfig,
        ModelConfig,
        VllmConfig,
        set_current_vllm_config,
    )
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    model_config = ModelConfig(
        str(folder),
        dtype="bfloat16",
        enforce_eager=True,
        skip_tokenizer_init=True,
        language_model_only=True,
    )
    config = VllmConfig(
        model_config=model_config,
        device_config=DeviceConfig("cpu"),
        load_config=LoadConfig(use_tqdm_on_load=False),
    )
    with set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype):
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, model_config)
        loader.load_weights(model, model_config)
    return model


def kernels_of(model: torch.nn.Module) -> list[str]:
    """The names of the kernels that vLLM has chosen for the quantized layers."""
    names = set()
    for module in model.modules():
        for holder in (getattr(module, "scheme", None), getattr(module, "quant_method", None)):
            for name, value in getattr(holder, "__dict__", {}).items():
                if name == "experts_cls":
                    names.add(getattr(value, "__name__", ""))
                elif type(value).__name__.endswith("Kernel"):
                    names.add(type(value).__name__)
    return sorted(filter(None, names))


def _leave_out_kernels() -> None:
    # It goes first, because it would take a mock of `cuda` for the package.
    importlib.import_module("tvm_ffi")
    sys.meta_path.insert(0, _AbsentKernels())
    torch.ops._C = MagicMock()
    torch.ops._moe_C = MagicMock()
    torch.library.register_fake = lambda *_, **__: lambda function: function
    torch.cuda.Stream = MagicMock
    torch.cuda.Event = MagicMock


def _pose_as_card(capability: tuple[int, int]) -> None:
    import vllm.platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class AbsentCard(CudaPlatformBase):
        device_type = "cpu"
        dist_backend = "gloo"

        @classmethod
        def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
            return DeviceCapability(*capability)

        @classmethod
        def get_device_name(cls, device_id: int = 0) -> str:
            return "absent"

        @classmethod
        def get_device_total_memory(cls, device_id: int = 0) -> int:
            return 80 * 2**30

        @classmethod
        def num_compute_units(cls, device_id: int = 0) -> int:
            return 132

        @classmethod
        def is_pin_memory_available(cls) -> bool:
            return False

    humming = importlib.import_module("humming.device").current_device
    humming.sm_version = 10 * capability[0] + capability[1]
    humming.is_ppu = False
    vllm.platforms._current_platform = AbsentCard()
