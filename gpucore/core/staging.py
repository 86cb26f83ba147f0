"""Large copies. One thread cannot fill the bus, so several pass pieces through pinned memory, a stream each."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from gpucore.core import tracing
from gpucore.core.driver import Driver, Queue
from gpucore.core.dtypes import Array
from gpucore.core.lease import Lease
from gpucore.core.locking import cached_property
from gpucore.core.queues import on_queue
from gpucore.core.work import TO_DEVICE, TO_HOST

PIECE = 8 << 20  # with smaller ones, the threads mostly wait for the GIL
STAGED = 2 * PIECE  # smaller copies go straight to the driver
MAX_LANES = 16

Fill: TypeAlias = Callable[[Array, int], object]  # puts the source's bytes from a position on into a uint8 array
Job: TypeAlias = Callable[[Array], None]  # moves one piece through the host memory it is given


class Transfer(NamedTuple):
    target: Lease
    offset: int
    nbytes: int
    fill: Fill


class Stager:
    def __init__(self, device: Driver) -> None:
        self.device = device
        self.lock = threading.Lock()
        self._lanes: dict[int, tuple[Queue, Array]] = {}

    @cached_property
    def useful(self) -> bool:
        """Whether pinned memory copies faster than any other."""
        return self.device.call(self.device.raw_pinned, 1) is not None

    def upload(self, transfers: Sequence[Transfer]) -> None:
        def move(transfer: Transfer, start: int, stage: Array) -> None:
            piece = stage[: transfer.nbytes - start]
            transfer.fill(piece, start)
            self.device.call(self.device.raw_write, transfer.target.block.handle, transfer.offset + start, piece)

        jobs: list[Job] = [partial(move, each, start) for each in transfers for start in range(0, each.nbytes, PIECE)]
        self._run(TO_DEVICE, sum(each.nbytes for each in transfers), jobs)

    def download(self, lease: Lease, offset: int, out: Array) -> None:
        def move(start: int, stage: Array) -> None:
            piece = out[start : start + PIECE]
            self.device.call(self.device.raw_read, lease.block.handle, offset + start, stage[: piece.size])
            np.copyto(piece, stage[: piece.size])

        self._run(TO_HOST, out.size, [partial(move, start) for start in range(0, out.size, PIECE)])

    def _run(self, name: str, nbytes: int, jobs: list[Job]) -> None:
        failures: list[BaseException] = []  # they may be the source's own, so they must not pass for the driver's
        try:
            tracing.copy_now(self.device, name, nbytes, self._share_out, jobs, failures)
            if failures:
                raise failures[0]
        finally:
            failures.clear()  # or a cycle through the traceback would keep the buffers

    def _share_out(self, jobs: list[Job], failures: list[BaseException]) -> None:
        self.device.raw_synchronize()  # the lanes' streams know nothing of earlier work
        lanes = max(1, min(len(jobs), os.cpu_count() or 1, MAX_LANES))
        waiting, ended = iter(jobs), threading.Semaphore(0)

        def work(lane: int) -> None:
            try:
                self._work(lane, waiting)
            except BaseException as failure:
                jobs.clear()
                failures.append(failure)
            ended.release()

        # Plain threads, since an executor refuses work once the main thread has ended.
        threads = [threading.Thread(target=work, args=[lane], name="gpucore-copy") for lane in range(lanes)]
        with self.lock:
            try:
                for thread in threads:
                    thread.start()
                for _ in threads:
                    ended.acquire()  # an interrupted join would take a running thread for ended
            finally:
                jobs.clear()  # after an interrupt, each lane stops at its next piece
                for thread in filter(threading.Thread.is_alive, threads):
                    thread.join()

    def _work(self, lane: int, waiting: Iterator[Job]) -> None:
        device = self.device
        if lane not in self._lanes:
            pinned = device.call(device.raw_staging, PIECE)
            self._lanes[lane] = device.call(device.raw_queue), np.empty(PIECE, np.uint8) if pinned is None else pinned
        queue, stage = self._lanes[lane]
        with on_queue(device, queue), tracing.untimed():
            for job in waiting:
                job(stage)
            device.call(device.raw_synchronize)
