"""switch-service."""

from trimtab_core.access.roles import Role
from trimtab_core.rpc.discovery import COLLECTOR, SWITCH
from trimtab_runtime.service import Service, run
from trimtab_switch.compat.clusterd.api import ClusterdApi
from trimtab_switch.compat.clusterd.config_maps import ConfigMaps
from trimtab_switch.job_links import JobLinksApi
from trimtab_switch.settings import SwitchSettings
from trimtab_switch.sign_ins import PassesApi
from trimtab_switch.switches.api import SwitchesApi
from trimtab_switch.switches.automatic import AutomaticChanges
from trimtab_switch.switches.lookup import JobLookup
from trimtab_switch.switches.ranks import HEARTBEAT_SECONDS, Ranks
from trimtab_switch.switches.store import SwitchStore


def assemble(service: Service[SwitchSettings]) -> None:
    switches = SwitchStore(service.store)
    jobs = JobLookup(switches, service.link(COLLECTOR))
    ranks = Ranks(service.store, service.tasks)
    automatic = AutomaticChanges(switches, ranks)
    service.rpc.add(SwitchesApi(jobs, switches, ranks))
    service.rpc.add(PassesApi(service.store, service.tokens.of(Role.ADMIN)))
    service.rpc.add(job_links := JobLinksApi(service.store, jobs))
    service.consume("job", {"job.deleted": job_links.on_job_deleted})
    service.consume(
        "job",
        {
            "job.started": jobs.on_job_started,
            "job.ended": automatic.on_job_ended,
            "job.deleted": jobs.on_job_deleted,
            "job.profiling": automatic.on_trace_wanted,
            "job.degraded": automatic.on_trace_wanted,
            "job.diagnosed": automatic.on_trace_done,
            "job.recovered": automatic.on_trace_done,
        },
    )
    # Another replica's change arrives as an event, or by the poll if the bus is down.
    service.on_every_replica("switch.changed", switches.on_switch_changed)
    service.every(1, "catching up with other replicas", switches.catch_up)
    service.every(1, "expiry", automatic.expire)
    service.every(HEARTBEAT_SECONDS, "heartbeat of ranks", ranks.heartbeat)

    # The rest is ClusterD's protocol.
    service.rpc.add(ClusterdApi(jobs, switches))
    if service.kubernetes:
        config_maps = ConfigMaps(service.kubernetes, switches, service.link(COLLECTOR))
        service.consume("job", {"job.started": config_maps.on_job_started})
        service.consume("switch", {"switch.changed": config_maps.on_switch_changed})
        service.as_leader("ConfigMaps", config_maps.watch_for_edits)


def main() -> None:
    run(SWITCH, SwitchSettings, assemble)


if __name__ == "__main__":
    main()
