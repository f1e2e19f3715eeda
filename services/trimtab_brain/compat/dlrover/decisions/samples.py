"""A usage sample's stored form, which is a quarter the size of its message."""

import struct
from collections.abc import Iterable

from trimtab_brain.compat.dlrover.decisions.model import ROLES, PodUse, Sample

# The global step, the time stamp and the speed; then each pod's role, id, CPU and memory.
_HEAD = struct.Struct("<qqf")
_POD = struct.Struct("<BIdd")
_ROLE_NUMBER = {role: number for number, role in enumerate(ROLES)}


def pack_sample(pods: Iterable[PodUse], speed: float, step: int, time_stamp: int) -> bytes:
    packed = [_POD.pack(_ROLE_NUMBER[role], pod, cpu, memory) for role, pod, cpu, memory in pods]
    return _HEAD.pack(step, time_stamp, speed) + b"".join(packed)


def unpack_sample(packed: bytes) -> Sample:
    global_step, time_stamp, speed = _HEAD.unpack_from(packed)
    pods = _POD.iter_unpack(packed[_HEAD.size :])
    named = ((ROLES[role], pod, cpu, memory) for role, pod, cpu, memory in pods)
    return Sample.of(named, round(speed, 2), global_step, time_stamp)
