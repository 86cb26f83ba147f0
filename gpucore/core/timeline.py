"""What a profile measured: as records, as a table, and as a trace."""

import itertools
import json
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import attrs

from gpucore.core.files import replacing
from gpucore.core.units import format_time
from gpucore.core.work import Kind, Scope


class Track(NamedTuple):
    device: str
    stream: int


class Timing(NamedTuple):
    """One step between its two marks."""

    kind: Kind
    name: str
    nbytes: int
    scopes: tuple[Scope, ...]
    thread: threading.Thread
    start: float
    seconds: float


@attrs.frozen(kw_only=True)
class Record:
    """One op, kernel, copy or graph replay. Times are in seconds, from the start of the profile."""

    kind: Kind
    name: str
    device: str
    stream: int  # 0 for the default one; the others are numbered as they are first used
    thread: str
    thread_id: int  # which tells apart threads of one name
    start: float
    end: float
    seconds: float  # of the device's time. With children, the sum of theirs, which leaves out the gaps between them.
    nbytes: int = 0  # that a copy moved
    children: tuple["Record", ...] = attrs.field(default=(), repr=False)
    depth: int = 0  # how many ops and replays it is within


def nest(streams: Iterable[tuple[Track, Iterable[Timing]]]) -> tuple[Record, ...]:
    """Records of the steps, and of the ops and replays that they were part of, with each ahead of its children."""
    roots: list[Record] = []
    for track, timings in streams:
        by_thread = defaultdict(list)
        for timing in timings:
            by_thread[timing.thread].append(timing)
        for steps in by_thread.values():
            roots += _level(track, steps, 0)
    return tuple(_flatten(sorted(roots, key=attrgetter("start"))))


def _level(track: Track, steps: Iterable[Timing], depth: int) -> Iterator[Record]:
    for scope, members in itertools.groupby(steps, lambda step: step.scopes[depth : depth + 1]):
        if not scope:
            yield from (_leaf(track, step) for step in members)
            continue
        children = tuple(_level(track, members, depth + 1))
        yield attrs.evolve(
            children[0],
            kind=scope[0].kind,
            name=scope[0].name,
            end=children[-1].end,
            seconds=sum(child.seconds for child in children),
            nbytes=0,
            children=children,
            depth=depth,
        )


def _leaf(track: Track, step: Timing) -> Record:
    return Record(
        kind=step.kind,
        name=step.name,
        device=track.device,
        stream=track.stream,
        thread=step.thread.name,
        thread_id=step.thread.ident or 0,
        start=step.start,
        end=step.start + step.seconds,
        seconds=step.seconds,
        nbytes=step.nbytes,
        depth=len(step.scopes),
    )


def _flatten(records: Iterable[Record]) -> Iterator[Record]:
    for record in records:
        yield record
        yield from _flatten(record.children)


def table(records: Sequence[Record]) -> str:
    """For each device, the totals by name, longest first, with each op's kernels beneath it."""
    sections = []
    for device in dict.fromkeys(record.device for record in records):
        roots = [record for record in records if record.device == device and not record.depth]
        total = _seconds(roots)
        heading = device, "kind", "calls", "total", "mean", "share", "GB/s"
        footing = "all", "", "", format_time(total), "", "", ""
        sections.append(_align([heading, *_rows(roots, total, ""), footing]))
    return "\n\n".join(sections) or "No work was queued on any device."


def _rows(records: Iterable[Record], total: float, indent: str) -> Iterator[tuple[str, ...]]:
    groups = defaultdict(list)
    for record in _without_replays(records):
        groups[record.kind, record.name].append(record)
    for (kind, name), calls in sorted(groups.items(), key=lambda group: -_seconds(group[1])):
        seconds, nbytes = _seconds(calls), sum(call.nbytes for call in calls)
        share = f"{seconds / total:.1%}" if total else ""
        rate = f"{nbytes / seconds / 1e9:.2f}" if nbytes and seconds else ""
        yield (
            indent + name,
            kind,
            str(len(calls)),
            format_time(seconds),
            format_time(seconds / len(calls)),
            share,
            rate,
        )
        yield from _rows((child for call in calls for child in call.children), total, indent + "  ")


def _without_replays(records: Iterable[Record]) -> Iterator[Record]:
    """So that an op has one row, whether it was called or replayed."""
    for record in records:
        yield from _without_replays(record.children) if record.kind == "graph" and record.children else [record]


def _seconds(records: Iterable[Record]) -> float:
    return sum(record.seconds for record in records)


def _align(rows: Sequence[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "  ".join(f"{{:{'<' if column < 2 else '>'}{width}}}" for column, width in enumerate(widths))
    return "\n".join(layout.format(*row).rstrip() for row in rows)


def save_trace(records: Sequence[Record], path: str | os.PathLike[str]) -> None:
    """Chrome's Trace Event format. A device is a process there, and each thread's work on a stream is a thread."""
    devices = _numbered(record.device for record in records)
    lane_of = attrgetter("device", "stream", "thread", "thread_id")
    lanes = _numbered(map(lane_of, records))
    events = [_naming("process_name", device, pid=pid) for device, pid in devices.items()]
    for (device, stream, thread, _), tid in lanes.items():
        events.append(_naming("thread_name", f"stream {stream}, {thread}", pid=devices[device], tid=tid))
    for record in records:
        # In whole nanoseconds, as Perfetto keeps them, or rounding could push a kernel past the end of its op.
        start, end = round(record.start * 1e9), round(record.end * 1e9)
        details = {"device_us": round(record.seconds * 1e6, 3)} | ({"bytes": record.nbytes} if record.nbytes else {})
        events.append(
            {
                "ph": "X",
                "name": record.name,
                "cat": record.kind,
                "pid": devices[record.device],
                "tid": lanes[lane_of(record)],
                "ts": start / 1e3,
                "dur": (end - start) / 1e3,
                "args": details,
            }
        )
    with replacing(path) as file:
        file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}).encode())


def _numbered(keys: Iterable[Any]) -> dict[Any, int]:
    return {key: number for number, key in enumerate(sorted(set(keys)), 1)}


def _naming(what: str, name: str, **ids: int) -> dict[str, Any]:
    return {"ph": "M", "name": what, **ids, "args": {"name": name}}
