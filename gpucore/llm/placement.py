"""Which layers go to which device, and which of their weights to the host."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence

from gpucore.core.device import Device
from gpucore.core.features import Feature
from gpucore.llm.fitting import FEW_SEQUENCES, Layout, Room, Share, context_for, layouts_for, offload_share
from gpucore.llm.plan import Limits, Part, Sizes, pages_for
from gpucore.models.model import Model


def place(model: Model, limits: Limits, devices: Sequence[Device], sizes: Sizes) -> list[Part]:
    """Fill the devices in turn, from the last layer back, so that the fastest has the head.

    A CPU that comes last takes as few feed-forward weights as will do, and whole layers only if all are too few.
    Each device keeps room for the context, for full passes and for a small batch. If they cannot, those shrink in turn.
    """
    if len(devices) == 1:
        return [Part(devices[0], range(len(model.layers)))]
    placer = _Placer(model, limits, devices, sizes)
    wanted = pages_for(limits.cache_tokens or context_for(model, limits))
    for pages in (wanted >> shift for shift in range(wanted.bit_length())):
        for parts in placer.choices(pages):
            if _complete(parts) and placer.host_has_room(parts):
                return parts
    # The last device gets all that is left, and `plan_memory` says what it lacks.
    parts = [part for part in parts if part.device is not devices[-1]]
    return [Part(devices[-1], range(parts[0].layers.start if parts else len(model.layers))), *parts]


class _Placer:
    def __init__(self, model: Model, limits: Limits, devices: Sequence[Device], sizes: Sizes) -> None:
        self._model, self._limits, self._sizes = model, limits, functools.cache(sizes)
        self._rooms = {device: Room.of(device) for device in devices}
        self._host = devices[-1] if _can_host(devices[-1]) else None

    def choices(self, pages: int) -> Iterator[list[Part]]:
        """Ways to place as much as fits beside so many pages of cache, the fastest first."""
        model, limits, count = self._model, self._limits, len(self._model.layers)
        layouts = functools.partial(layouts_for, model, limits, pages=pages, largest_batch=FEW_SEQUENCES)
        rooms = list(self._rooms.values())
        for faster in self._without_the_slower(rooms):
            for layout in layouts(faster):
                yield self._fill(faster, layout, pages, 0)
        if self._host:
            cards = rooms[:-1]
            for layout in layouts(cards, offloading=True):
                yield self._offloading_fewest(cards, layout, pages)
        for layout in layouts(rooms):
            by_layers, offloading = (self._fill(rooms, layout, pages, each) for each in (0, count if self._host else 0))
            if self._layers_on_cards(offloading) > self._layers_on_cards(by_layers):
                yield offloading
            yield by_layers

    def host_has_room(self, parts: list[Part]) -> bool:
        return all(share.room.nbytes > 0 for share in offload_share(self._model, parts, self._rooms, self._sizes))

    def _without_the_slower(self, rooms: list[Room]) -> Iterator[list[Room]]:
        """The fastest kind of device, then the two fastest, and so on. Using a slower costs more than small passes."""
        for count, (before, room) in enumerate(itertools.pairwise(rooms), 1):
            if room.device is self._host or room.device.info.kind != before.device.info.kind:
                yield rooms[:count]

    def _offloading_fewest(self, cards: list[Room], layout: Layout, pages: int) -> list[Part]:
        fill = functools.partial(self._fill, cards, layout, pages)
        return fill(bisect.bisect(range(len(self._model.layers)), False, 1, key=lambda count: _complete(fill(count))))

    def _fill(self, rooms: list[Room], layout: Layout, pages: int, offloading: int) -> list[Part]:
        """With the feed-forward weights of the first `offloading` layers on the host."""

        def part_of(device: Device, start: int, stop: int) -> Part:
            offloaded = range(start, start if device is self._host else min(stop, offloading))
            return Part(device, range(start, stop), offloaded, self._host if offloaded else None)

        def fits(room: Room, stop: int, start: int) -> bool:
            part = part_of(room.device, start, stop)
            share = Share.of(self._model, part, room, weights := self._sizes(part))
            if part.offloaded and not _can_stream(room.device, weights.streamed):
                return False
            margin = share.margin + share.rounding
            return _loading_peak(share.to_load) <= share.offered and share.pages(layout, margin) >= pages

        parts, stop = list[Part](), len(self._model.layers)
        for room in rooms:
            if room.device is self._host:
                room = room.less(size for part in parts for size in self._sizes(part).offloaded)
            starts = [cut for cut in self._model.cuts if cut < stop]
            if (index := bisect.bisect(starts, False, key=functools.partial(fits, room, stop))) < len(starts):
                parts.insert(0, part_of(room.device, starts[index], stop))
                stop = starts[index]
        return parts

    def _layers_on_cards(self, parts: list[Part]) -> int:
        return sum(len(part.layers) for part in parts if part.device is not self._host)


def _complete(parts: list[Part]) -> bool:
    return bool(parts) and parts[0].layers.start == 0


def _loading_peak(sizes: Sequence[int]) -> int:
    """Weights load largest first, and each is held twice while the backend lays it out."""
    ordered = sorted(sizes, reverse=True)
    return max(loaded + size for loaded, size in zip(itertools.accumulate(ordered), ordered, strict=True))


def _can_host(device: Device) -> bool:
    return device.info.kind == "cpu" and {Feature.HOST_VIEW, Feature.DLPACK} <= device.features


def _can_stream(device: Device, nbytes: int) -> bool:
    """Whether it can run `move_bits`, and hold a matrix of this size in one buffer, with its padding."""
    largest = device.info.max_allocation or device.info.memory
    return bool({Feature.KERNELS, Feature.HOST_VIEW} & device.features) and 1.25 * nbytes <= largest
