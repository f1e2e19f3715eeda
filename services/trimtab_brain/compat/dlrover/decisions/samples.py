"""A usage sample's stored form, which is a quarter the size of its message."""

import struct
from collections.abc import Sequence

from trimtab_brain.compat.dlrover.decisions.model import ROLES, Sample

# The global step, the time stamp and the speed; then each pod's role, id, CPU and memory.
_HEAD = struct.Struct("<qqf")
_POD = struct.Struct("<BIdd")
_ROLE_NUMBER = {role: number for number, role in enumerate(ROLES)}


def pack_pod(role: str, pod: int, cpu: float, memory: float) -> bytes:
    return _POD.pack(_ROLE_NUMBER[role], pod, cpu, memory)


def pack_sample(global_step: int, time_stamp: int, speed: float, pods: Sequence[bytes]) -> bytes:
    return _HEAD.pack(global_step, time_stamp, speed) + b"".join(pods)


def unpack_sample(packed: bytes) -> Sample:
    global_step, time_stamp, speed = _HEAD.unpack_from(packed)
    pods = _POD.iter_unpack(packed[_HEAD.size :])
    named = ((ROLES[role], pod, cpu, memory) for role, pod, cpu, memory in pods)
    return Sample.of(named, round(speed, 2), global_step, time_stamp)
