"""Format 1 held each caller's environment, and held specs, messages and logs unmasked."""

from dataclasses import dataclass, replace

from trimtab_core.masking import Masker
from trimtab_optimizer.benchmarks.log_stores import LogStore
from trimtab_optimizer.engine.logs import Logs
from trimtab_optimizer.engine.records import caller_fields
from trimtab_optimizer.engine.trials import TrialRecords
from trimtab_optimizer.secrets.marks import Secrets, withhold
from trimtab_optimizer.secrets.stores import SecretStore
from trimtab_protos.trimtab.optimizer.v1 import Caller, Experiment, Trial
from trimtab_runtime.store import Document


@dataclass(frozen=True)
class SecretsMigration:
    """The experiment's own document changes last, so that this can be interrupted and repeated."""

    secret_store: SecretStore
    trials: TrialRecords
    logs: Logs
    log_store: LogStore

    async def __call__(self, stored: Document) -> Document:
        caller = Caller.parse(stored.pop("caller"))
        experiment, secrets = withhold(Experiment.parse(stored["data"]), Secrets(caller))
        if not secrets.is_empty:
            await self.secret_store.put(experiment.uid, secrets)
        masker = secrets.masker()
        await self.logs.rewrite(experiment.uid, masker.output)
        for trial in await self.trials.of(experiment.uid):
            before = bytes(trial)
            _mask_trial(trial, secrets, masker)
            if bytes(trial) != before:
                await self.trials.replace(experiment.uid, trial.name, trial)
            key = trial.benchmark.log_key if trial.benchmark else ""
            if (
                key
                and (log := await self.log_store.get(key))
                and (safe := masker.output(log)) != log
            ):
                await self.log_store.put(key, safe)
        _mask_messages(experiment, masker)
        experiment.reproduce = masker.text(experiment.reproduce)
        if experiment.best:
            _mask_trial(experiment.best, secrets, masker)
        # The new epoch takes the lease from any earlier version, which would run the marks.
        changed = {"data": bytes(experiment), "epoch": stored["epoch"] + 1}
        return stored | changed | caller_fields(caller)


def _mask_trial(trial: Trial, secrets: Secrets, masker: Masker) -> None:
    _mask_messages(trial, masker)
    trial.values = secrets.marked_values(trial.values)
    if job := trial.benchmark:
        job.scenarios = secrets.marked_values(job.scenarios)
        job.configurations = secrets.marked_values(job.configurations)
        if job.reading:
            job.reading = replace(job.reading, parse_result=masker.json(job.reading.parse_result))


def _mask_messages(subject: Experiment | Trial, masker: Masker) -> None:
    subject.message = masker.text(subject.message)
    subject.notes = list(map(masker.text, subject.notes))
    for condition in subject.conditions:
        condition.message = masker.text(condition.message)
