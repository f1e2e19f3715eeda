"""switch-service."""

from trimtab_core.rpc.discovery import COLLECTOR, SWITCH
from trimtab_runtime.consumer import EventHandler
from trimtab_runtime.events import Event
from trimtab_runtime.service import Service, run
from trimtab_runtime.tokens import Access
from trimtab_switch.compat.clusterd.api import ClusterdApi
from trimtab_switch.compat.clusterd.config_maps import ConfigMaps
from trimtab_switch.settings import SwitchSettings
from trimtab_switch.sign_ins import PassesApi
from trimtab_switch.switches.api import SwitchesApi
from trimtab_switch.switches.auto_trace import Lending
from trimtab_switch.switches.expiry import Expiry
from trimtab_switch.switches.fanout import Fanout
from trimtab_switch.switches.lookup import Directory
from trimtab_switch.switches.ranks import HEARTBEAT_SECONDS, Presence
from trimtab_switch.switches.store import Board


def assemble(service: Service[SwitchSettings]) -> None:
    fanout = Fanout()
    board = Board(service.store, fanout)
    directory = Directory(board, service.link(COLLECTOR))
    presence = Presence(service.store, service.tasks)
    expiry = Expiry(board, presence)
    lending = Lending(board)
    service.rpc.add(ClusterdApi(directory, board), Access.OPEN)
    service.rpc.add(
        SwitchesApi(directory, board, presence),
        except_for={"Watch": Access.TRAINER, "Acknowledge": Access.TRAINER},
    )
    service.rpc.add(PassesApi(service.store))
    service.consume(
        "job",
        {
            "job.started": _with_config_maps(service, board, directory.on_job_started),
            "job.ended": expiry.on_job_ended,
            "job.deleted": directory.on_job_deleted,
            "job.profiling": lending.on_trace_wanted,
            "job.degraded": lending.on_trace_wanted,
            "job.diagnosed": lending.on_trace_done,
            "job.recovered": lending.on_trace_done,
        },
    )
    # Another replica's change arrives as an event, or by the poll if the bus is down.
    service.on_every_replica("switch.changed", board.on_switch_changed)
    service.every(1, "catching up with other replicas", board.catch_up)
    service.every(1, "expiry", expiry.sweep)
    service.every(HEARTBEAT_SECONDS, "presence", presence.heartbeat)


def _with_config_maps(
    service: Service[SwitchSettings], board: Board, on_job_started: EventHandler
) -> EventHandler:
    """In a cluster, start keeping the jobs' ConfigMaps, and add their part to the handler."""
    if service.kubernetes is None:
        return on_job_started
    config_maps = ConfigMaps(service.kubernetes, board, service.link(COLLECTOR))
    service.consume("switch", {"switch.changed": config_maps.on_switch_changed})
    service.as_leader("ConfigMaps", config_maps.watch_for_edits)

    async def both(event: Event) -> None:
        await on_job_started(event)
        await config_maps.on_job_started(event)

    return both


def main() -> None:
    run(SWITCH, SwitchSettings, assemble)


if __name__ == "__main__":
    main()
