"""Translates between ClusterD's messages and ours."""

from trimtab_core import switches
from trimtab_core.errors import InvalidInputError
from trimtab_protos import DataStatusRes, ProfilingSwitch
from trimtab_protos.trimtab.switch.v1 import SwitchState

OK = 200
BAD_REQUEST = 300
CANNOT_READ = 404
CANNOT_CHANGE = 500

_FIELD_OF = {
    switches.COMMUNICATION: "communication_operator",
    switches.STEP: "step",
    switches.CHECKPOINT: "save_checkpoint",
    switches.FORWARD: "fp",
    switches.DATA_LOADER: "data_loader",
}


def check_job_name(name: str) -> None:
    """ClusterD asks only for one slash. A name that no job can have is just an unknown job."""
    if name.count("/") != 1:
        raise InvalidInputError(f"jobNsName: {name[:300]!r} must be NAMESPACE/NAME")


def requested_values(message: ProfilingSwitch | None) -> dict[str, bool]:
    given = message or ProfilingSwitch()
    return {name: switches.is_on(getattr(given, field), name) for name, field in _FIELD_OF.items()}


def status_reply(state: SwitchState, message: str) -> DataStatusRes:
    values = {_FIELD_OF[switch.name]: "on" if switch.on else "off" for switch in state.switches}
    return DataStatusRes(message=message, profiling_switch=ProfilingSwitch(**values), code=OK)


def subscription_reply(state: SwitchState) -> bytes:
    return bytes(status_reply(state, "update profiling switch"))
