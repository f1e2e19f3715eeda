"""switch-service."""

from trimtab._shared.discovery import COLLECTOR, SWITCH
from trimtab_runtime.service import Service, run
from trimtab_runtime.tokens import Access
from trimtab_switch.board import Board
from trimtab_switch.clusterd_api import ClusterdApi
from trimtab_switch.directory import Directory
from trimtab_switch.expiry import Expiry
from trimtab_switch.fanout import Fanout
from trimtab_switch.lending import Lending
from trimtab_switch.presence import HEARTBEAT_SECONDS, Presence
from trimtab_switch.settings import SwitchSettings
from trimtab_switch.switches_api import SwitchesApi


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
    service.consume(
        "job",
        {
            "job.started": directory.on_job_started,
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
    service.every(0.25, "expiry", expiry.sweep)
    service.every(HEARTBEAT_SECONDS, "presence", presence.heartbeat)


def main() -> None:
    run(SWITCH, SwitchSettings, assemble)


if __name__ == "__main__":
    main()
