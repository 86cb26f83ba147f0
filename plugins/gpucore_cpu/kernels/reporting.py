"""The code by which a kernel reports to the host: records for printf, and events for the monitor."""

from gpucore.plugin import tree
from gpucore_cpu.kernels import printing
from gpucore_cpu.kernels.arithmetic import convert
from gpucore_cpu.kernels.flow import Flow
from gpucore_cpu.kernels.frame import Format
from gpucore_cpu.kernels.monitor import FINDING_WORDS, Event
from gpucore_cpu.kernels.schedule import Schedule
from gpucore_cpu.kernels.ssa import Effect, Name
from gpucore_cpu.kernels.values import BITS, FALSE, FLOATS, Value, constant
from gpucore_cpu.kernels.variants import WARP


class Reporter:
    def __init__(self, flow: Flow, schedule: Schedule, *, monitored: bool) -> None:
        self.flow, self.lanes, self.code, self.schedule = flow, flow.lanes, flow.code, schedule
        self.monitored = monitored
        self.formats: list[Format] = []
        self.sites: list[str] = []
        self.granule = 8

    def print(self, node: tree.Print, values: list[Value]) -> None:
        lanes, code = self.lanes, self.code
        self.formats.append(Format(node.texts, node.conversions, tuple(value.size for value in values)))
        widened = (
            convert(lanes, each, "double" if each.kind in FLOATS else "i64", from_signed=True) for each in values
        )
        record = [constant("i64", len(self.formats)), *(lanes.reinterpret(each, "i64") for each in widened)]
        buffer = lanes.reinterpret(self.schedule.word("printed"), "ptr").scalar

        capacity = self.schedule.word("printed_words")

        def add(word: int, amount: int) -> str:
            text = f"atomicrmw add ptr {code.element('i64', buffer, word)}, i64 {amount} monotonic"
            return code.emit("i64", text, Effect.WRITES)

        def append(*words: Name) -> None:
            start = add(printing.CLAIMED, len(words))

            def write() -> None:
                for index, word in enumerate(words, printing.RECORDS):
                    code.store("i64", word, code.element("i64", code.element("i64", buffer, start), index))

            fits = lanes.compare("ule", lanes.binary("add", Value("i64", start), len(words)), capacity)
            code.either(fits.scalar, "void", write, lambda: add(printing.DROPPED, 1))

        self.flow.require_lanes()
        lanes.one_by_one(self.flow.mask, "void", append, *record)

    def access(self, event: Event, line: tree.Line, pointer: Value, value: Value) -> None:
        """To shared memory. The value gives its size, and what is written."""
        if not self.monitored:
            return
        lanes = self.lanes
        self.granule = min(self.granule, value.size)
        offsets = lanes.binary("sub", *(lanes.reinterpret(each, "i64") for each in (pointer, self.schedule.shared)))
        bits = lanes.resize(lanes.reinterpret(value, f"i{BITS[value.kind]}"), "i64")
        for name, each in ("offsets", offsets), ("values", bits):
            self.code.store(*lanes.typed(each), self.code.slot(name, 8 * WARP))
        self.tell(event, line, value.size)

    def tell(self, event: Event, line: tree.Line | None = None, size: int = 0) -> None:
        if not self.monitored:
            return
        lanes, code, schedule = self.lanes, self.code, self.schedule
        if line and (event is Event.BARRIER or str(line) not in self.sites):  # two barriers may share a line
            self.sites.append(str(line))
        site = len(self.sites) - 1 - self.sites[::-1].index(str(line)) if line else 0
        findings = lanes.reinterpret(schedule.word("findings"), "ptr")
        arguments = [  # those of `monitor.observe`
            lanes.offset(schedule.shared, schedule.word("monitor_offset")),
            lanes.offset(findings, Value("i64", "%seat"), 8 * FINDING_WORDS),
            *(Value("ptr", code.slot(name, 8 * WARP)) for name in ("offsets", "values")),
            constant("i64", size),
            constant("i64", site),
            lanes.resize(schedule.first_thread, "i64"),
            schedule.block_number,
            *map(schedule.word, ("threads", "granule", "monitor_offset")),
        ]
        slots = code.slot("event", 8 * len(arguments))
        for index, each in enumerate(arguments):
            code.store(each.kind, each.scalar, code.element("i64", slots, index))
        mask = lanes.resize(lanes.bits(FALSE if event is Event.END_ROUND else self.flow.mask), "i64")
        observe = lanes.reinterpret(schedule.word("monitor"), "ptr")
        code.do(f"call void {observe.scalar}(ptr {slots}, i64 {event.value}, i64 {mask.scalar})")
