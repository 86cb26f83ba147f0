"""Lists NVIDIA cards, with what each can do or why it cannot be used."""

import re
from importlib import import_module
from pathlib import Path

from gpucore.plugin import Backend, Device, DeviceInfo, Feature, Toolchain
from gpucore_cuda import driver

_FROM_LEVEL = {
    Feature.DYNAMIC_PARALLELISM: (3, 5),
    Feature.FP16: (5, 3),
    "cuda.dp4a": (6, 1),
    Feature.TENSOR_CORES: (7, 0),
    Feature.BF16: (8, 0),
    Feature.ASYNC_COPY: (8, 0),
    "cuda.dependent_launch": (9, 0),
    "cuda.bulk_copy": (9, 0),
    "cuda.clusters": (9, 0),
}
# Turing cards whose chips have no tensor cores. The driver has no query for this.
_NO_TENSOR_CORES = r"GTX 16|MX[45]50|\bT(400|500|550|600|1000|1200|2000)\b"


class CudaBackend(Backend):
    name, priority, api_version = "cuda", 100, 1
    environment = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")

    def preload(self) -> None:
        import_module("gpucore_cuda.device")

    def probe(self) -> list[DeviceInfo]:
        nvidia = driver.Driver.ask()  # in a child process

        from gpucore_cuda.stack import Stack, dotted, suitable_major

        stack = Stack.find()
        major = suitable_major(nvidia.cuda, [card.level for card in nvidia.cards])
        infos = []
        for card in nvidia.cards:
            problem, fix = stack.problem(nvidia.cuda, card.level, major) or ("", "")
            if card.prohibited:
                problem, fix = "its compute mode is Prohibited", f"sudo nvidia-smi -i {card.bus} -c DEFAULT"
            info = DeviceInfo(
                backend=self.name,
                index=card.index,
                name=card.name,
                kind="integrated" if card.integrated else "discrete",
                level=card.level,
                memory=card.memory,
                features=_features(card, nvidia.cuda),
                driver_version=str(nvidia),
                runtime_version=dotted(stack.nvrtc or ()),
                units=card.multiprocessors,
                problem=problem,
                fix=fix,
            )
            infos.append(info)
        return infos

    def open(self, info: DeviceInfo) -> Device:
        from gpucore_cuda.device import CudaDevice

        return CudaDevice(info)

    def toolchain(self, target: str) -> Toolchain:
        from gpucore_cuda.toolchain import Nvrtc

        return Nvrtc(target)

    def kernel_files(self) -> list[Path]:
        return sorted(Path(__file__).parent.rglob("*.cu"))

    def diagnose(self) -> dict[str, str]:
        from gpucore_cuda.diagnosis import Machine

        return Machine.examine().facts()

    def settings(self) -> dict[str, str | list[str]]:
        from gpucore_cuda.diagnosis import Machine

        best = Machine.examine().best_toolkit()
        return best.settings() if best else {}


def _features(card: driver.Card, cuda: tuple[int, int]) -> set[str]:
    has = {feature: card.level >= level for feature, level in _FROM_LEVEL.items()}
    has[Feature.TENSOR_CORES] &= not re.search(_NO_TENSOR_CORES, card.name)
    has[Feature.UNIFIED_MEMORY] = card.managed_memory
    has[Feature.GREEN_CONTEXTS] = cuda >= (12, 4) and card.level >= (6, 0)
    has[Feature.MIG] = card.partitionable
    has["cuda.wgmma"] = card.level == (9, 0)
    always = {Feature.KERNELS, Feature.STREAMS, Feature.GRAPHS, Feature.DLPACK, Feature.FP64}
    return {*always, *(feature for feature, present in has.items() if present)}
