"""What `gpucore doctor` shows about CUDA: the driver, the wheels, and how each toolkit fits them."""

from typing import Self

import attrs

from gpucore.plugin import Unavailable
from gpucore_cuda.driver import Card, Driver
from gpucore_cuda.stack import Stack, Version, card_misfit, dotted, driver_misfit
from gpucore_cuda.toolkits import Toolkit, find_toolkits


@attrs.frozen
class Machine:
    driver: str  # its version, or why there is none
    cuda: Version | None  # the newest that the driver runs
    cards: list[Card]
    stack: Stack
    toolkits: list[Toolkit]

    @classmethod
    def examine(cls) -> Self:
        try:
            nvidia = Driver.ask()
        except Unavailable as error:
            return cls(error.reason, None, [], Stack.find(), find_toolkits())
        return cls(str(nvidia), nvidia.cuda, nvidia.cards, Stack.find(), find_toolkits())

    def facts(self) -> dict[str, str]:
        stack, best = self.stack, self.best_toolkit()
        facts = {
            "driver": self.driver,
            "CuPy": ", ".join(map(" ".join, stack.cupy.items())) or "not installed",
            "cuda-bindings": stack.bindings or "not installed",
            "NVRTC": f"{dotted(stack.nvrtc)} at {stack.nvrtc_path}" if stack.nvrtc else "not found",
        }
        for toolkit in self.toolkits:
            marks = {"in use": bool(stack.nvrtc) and toolkit.holds(stack.nvrtc_path), "best": toolkit is best}
            notes = ", ".join([toolkit.source, *(mark for mark, applies in marks.items() if applies)])
            misfits = [*self._obstacles(toolkit), *self._card_misfits(toolkit), *self._cupy_misfits(toolkit)]
            misfits += [f"lacks {name}" for name in toolkit.missing]
            facts[f"toolkit {toolkit.root}"] = f"{dotted(toolkit.version)} ({notes}): {'; '.join(misfits) or 'fits'}"
        return facts if self.toolkits else {**facts, "toolkit": "none found"}

    def best_toolkit(self) -> Toolkit | None:
        """Of those that can work: the one for the most cards, then CuPy's own, then the most complete and newest."""

        def merit(toolkit: Toolkit) -> tuple[int, ...]:
            lacks = (self._card_misfits(toolkit), self._cupy_misfits(toolkit), toolkit.missing)
            return *(-len(lack) for lack in lacks), *toolkit.version

        def can_work(toolkit: Toolkit) -> bool:
            serves_a_card = len(self._card_misfits(toolkit)) < max(1, len(self.cards))
            return serves_a_card and "nvrtc" in toolkit.libraries and not self._obstacles(toolkit)

        return max(filter(can_work, self.toolkits), key=merit, default=None)

    def _obstacles(self, toolkit: Toolkit) -> list[str]:
        return [misfit] if (misfit := driver_misfit(toolkit.version, self.cuda or toolkit.version)) else []

    def _card_misfits(self, toolkit: Toolkit) -> list[str]:
        misfits = ((card, card_misfit(toolkit.version, card.level)) for card in self.cards)
        return [f"not for cuda:{card.index}, as {misfit}" for card, misfit in misfits if misfit]

    def _cupy_misfits(self, toolkit: Toolkit) -> list[str]:
        major = self.stack.built_for
        return [f"CuPy needs CUDA {major}"] if major and major != toolkit.version[0] else []
