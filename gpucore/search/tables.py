"""The records of a collection's rows, in a table for each segment of its index. Like those, none ever changes."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Self

import attrs
import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.tensor import Tensor
from gpucore.ops.search.match_rows import match_rows
from gpucore.search.records import Records
from gpucore.search.segments import Segment, as_array


@attrs.frozen(eq=False)
class Table:
    """The inverted index lies on the device, so a filter costs the host nothing for each row."""

    segment: Segment
    lines: Array
    terms: Tensor  # ascending
    owners: Tensor

    @classmethod
    def of(cls, segment: Segment, sources: Sequence[Records]) -> Self:
        """Each of the segment's rows is in one of the `sources`, which may have others too."""
        ids, lines = as_array(segment.ids), np.empty(len(segment.ids), object)
        terms, owners = [], []
        for source in sources:
            rows = ids.searchsorted(source.ids).clip(max=len(ids) - 1)
            here = ids[rows] == source.ids
            lines[rows[here]] = source.lines[here]
            kept = here[source.owners]
            terms.append(source.terms[kept])
            owners.append(rows[source.owners[kept]])
        all_terms, device = np.concatenate(terms), segment.vectors.device
        order = np.argsort(all_terms, stable=True)
        return cls(
            segment,
            lines,
            device.asarray(all_terms[order], name="collection terms"),
            device.asarray(np.concatenate(owners)[order], np.int32, "collection terms"),
        )

    def on_host(self) -> Records:
        return Records(as_array(self.segment.ids), self.lines, self.terms.numpy(), self.owners.numpy())

    def matching(self, wanted: Tensor) -> Segment:
        """The segment, for a search of the rows that have the `wanted` terms."""
        segment = self.segment
        allowed = match_rows(self.terms, self.owners, len(segment.ids), wanted, segment.allowed)
        return attrs.evolve(segment, allowed=allowed)


def follow(tables: Sequence[Table], segments: Sequence[Segment], added: Records) -> Iterator[Table]:
    """The tables of an index that has changed. Only segments that were merged or compacted get new ones."""
    by_sketch = {id(table.segment.sketch): table for table in tables}
    for segment in segments:
        if same := by_sketch.get(id(segment.sketch)):
            yield attrs.evolve(same, segment=segment)
            continue
        first, last = segment.ids[0], segment.ids[-1]
        older = [table for table in tables if table.segment.ids[0] <= last and table.segment.ids[-1] >= first]
        yield Table.of(segment, [*(table.on_host() for table in older), added])


def line_of(tables: Sequence[Table], id: int) -> str:
    table = tables[bisect.bisect(tables, id, key=lambda table: table.segment.ids[0]) - 1]
    ids = table.segment.ids
    line: str = table.lines[id - ids.start if isinstance(ids, range) else ids.searchsorted(id)]
    return line
