"""What `trimtab run` has been asked to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum


class OnHang(StrEnum):
    REPORT = "report"
    KILL = "kill"


@dataclass(frozen=True)
class Launch:
    job: str
    command: Sequence[str]
    role: str = ""
    labels: Sequence[str] = ()
    # These two are recorded as the request.
    cpu_cores: float = 0
    memory_bytes: int = 0
    # Past this the job is killed. Only the user sets it.
    memory_limit_bytes: int = 0
    probe: bool = True
    auto_trace: bool = True
    verdict: bool = True
    on_hang: OnHang = OnHang.REPORT
    commit: str = ""
    # What `--tuned` applies: a value for each setting.
    settings: Mapping[str, str] = field(default_factory=dict)
