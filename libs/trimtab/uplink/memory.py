"""Passes what a probe has sent to the watch on the job's memory."""

from trimtab import signals
from trimtab.probe.channel import Message
from trimtab_core.growth.curve import Part
from trimtab_core.growth.holder import Holder
from trimtab_core.growth.watch import GrowthWatch


def note_records(watch: GrowthWatch, pid: int, rank: int, records: Message) -> None:
    ends = [((start + ns) / 1e9, number) for number, start, ns, _ in records["steps"]]
    watch.add_steps(pid, rank, ends)
    for piece in records["slices"]:
        for (name, *_), begun in piece["signals"]:
            if name == signals.EPOCHS.name:
                watch.add_epochs(piece["end_ns"] / 1e9, pid, begun)
    for time_ns, *figures in records["gpu_memory"]:
        watch.add_allocator(time_ns / 1e9, rank, *figures)
    note_holders(watch, rank, records, in_worker=False)


def note_holders(watch: GrowthWatch, rank: int, message: Message, *, in_worker: bool) -> None:
    for holder in message["holders"]:
        watch.add_holder(Part(rank, in_worker), Holder(*holder))
