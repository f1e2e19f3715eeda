from trimtab_brain.api import AdvisorApi
from trimtab_brain.compat.dlrover.assembly import SettingsWithDlrover, add_dlrover
from trimtab_brain.histories import Histories
from trimtab_brain.learning import RUN_EVENTS, Learning
from trimtab_brain.plans import Plans
from trimtab_core.rpc.discovery import BRAIN, COLLECTOR
from trimtab_runtime.service import Service, run


def assemble(service: Service[SettingsWithDlrover]) -> None:
    settings = service.settings
    histories = Histories(service.store, settings.caps, settings.retention)
    plans = Plans(service.store, settings.retention)
    collector = service.link(COLLECTOR)
    learning = Learning(histories)
    service.rpc.add(AdvisorApi(histories, plans, collector, settings.caps))
    service.consume("job", dict.fromkeys(RUN_EVENTS, learning.on_run))
    service.consume("job", dict.fromkeys(("job.diagnosed", "job.recovered"), learning.on_diagnosis))
    service.consume("job", {"job.deleted": learning.on_job_deleted})
    service.consume("experiment", {"experiment.finished": learning.on_experiment_finished})
    add_dlrover(service, histories, plans, collector)


def main() -> None:
    run(BRAIN, SettingsWithDlrover, assemble)


if __name__ == "__main__":
    main()
