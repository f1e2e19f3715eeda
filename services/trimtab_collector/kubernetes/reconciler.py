"""The leader's work: writes the cluster's jobs, trials and nodes down, and asks the kubelets."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from trimtab_collector.attribution.nodes import Nodes
from trimtab_collector.kubernetes.enrolment import Enrolment
from trimtab_collector.kubernetes.kubelet import PodMeter, PodReading, read_summary
from trimtab_collector.kubernetes.kubelet_client import KubeletClient
from trimtab_collector.kubernetes.objects import Kubelet, Pod
from trimtab_collector.kubernetes.runs import TrackedRun
from trimtab_collector.usage.trials import Trials
from trimtab_core.errors import InvalidInputError, NotFoundError, TrimtabError
from trimtab_core.states import RunState
from trimtab_protos.trimtab.collector.v1 import Node
from trimtab_protos.trimtab.optimizer.v1 import TrialContainer, TrialRequest
from trimtab_runtime.tasks import in_waves, wait_for_signal

log = logging.getLogger(__name__)

# By pod uid.
_Readings = dict[str, PodReading]

_SOURCE = "kubernetes"
_SHORTEST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 1.0
_KUBELETS_AT_ONCE = 32


class Reconciler:
    """Made anew for each term as leader, and after each failure: it then starts from the store."""

    def __init__(
        self, kubelets: KubeletClient, enrolment: Enrolment, trials: Trials, nodes: Nodes
    ) -> None:
        self._kubelets = kubelets
        self._inventory = enrolment.inventory
        self._enrolment = enrolment
        self._trials = trials
        self._nodes = nodes
        self._runs: dict[str, TrackedRun] = {}
        self._trial_pods: dict[str, tuple[Pod, PodMeter]] = {}
        self._stored_nodes: dict[str, Node] = {}
        self._kubelet_of: dict[str, Kubelet] = {}
        self._nodes_in_use: set[str] = set()
        self._silent_nodes: set[str] = set()

    async def run(self, sample_seconds: float) -> None:
        """One loop does all the writing, and no kubelet holds it up."""
        self._stored_nodes = {node.id: node for node in await self._nodes.present(source=_SOURCE)}
        asking = asyncio.create_task(self._ask_kubelets(sample_seconds))
        try:
            while True:
                # Without the API we know nothing, and must not vouch for a pod's being there.
                if self._inventory.is_synced:
                    readings = asking.result() if asking.done() else None
                    await self._record(readings)
                    if readings is not None:
                        asking = asyncio.create_task(self._ask_kubelets(sample_seconds))
                await asyncio.sleep(_SHORTEST_PAUSE_SECONDS)
                await wait_for_signal(self._inventory.changed, _LONGEST_PAUSE_SECONDS)
        finally:
            asking.cancel()
            await self._kubelets.close()

    async def _record(self, readings: _Readings | None) -> None:
        inventory = self._inventory
        deleted = {*inventory.pods.deleted, *inventory.controllers.deleted}
        by_run: defaultdict[str, list[Pod]] = defaultdict(list)
        of_trials: dict[str, tuple[str, Pod]] = {}
        self._nodes_in_use = set()
        for pod in filter(lambda pod: pod.started_at, inventory.pods.views.values()):
            controller, trial, _ = inventory.ownership(pod)
            is_running = pod.state == RunState.RUNNING and pod.uid not in deleted
            if controller:
                by_run[controller.uid].append(pod)
            elif trial and is_running:
                of_trials[pod.uid] = trial, pod
            if (controller or trial) and is_running:
                self._nodes_in_use.add(pod.node)
        self._runs = {
            uid: self._runs.get(uid) or TrackedRun(self._enrolment)
            for uid in inventory.controllers.views
            if uid in by_run or uid in self._runs
        }
        await in_waves(
            self._record_run(uid, by_run[uid], deleted, readings)
            for uid, run in self._runs.items()
            if not run.is_over
        )
        await self._record_trials(of_trials, readings)
        await self._record_nodes()

    async def _record_run(
        self, uid: str, pods: Sequence[Pod], deleted: set[str], readings: _Readings | None
    ) -> None:
        run, controller = self._runs[uid], self._inventory.controllers.views.get(uid)
        if controller is None:
            return
        now = datetime.now(UTC)
        try:
            await run.follow(controller, sorted(pods, key=lambda p: p.started_at or now), deleted)
            if readings is not None:
                await run.sample(readings)
        except NotFoundError:
            run.is_over = True
        except InvalidInputError as error:
            log.warning("cannot record %s: %s", controller.job, error)
            run.is_over = True

    async def _record_trials(
        self, pods: Mapping[str, tuple[str, Pod]], readings: _Readings | None
    ) -> None:
        for uid in self._trial_pods.keys() - pods.keys():
            await self._trials.forget_pod(uid)
            del self._trial_pods[uid]
        for uid, (trial, pod) in pods.items():
            before, meter = self._trial_pods.get(uid) or (None, PodMeter())
            if readings and uid in readings:
                meter.add(readings[uid])
            if readings is not None or pod != before:
                meter.forget_if_stale()
                used = TrialContainer(pod.name, pod.node, "", meter.cpu_cores, meter.memory_bytes)
                asked = pod.requested
                used.requested = TrialRequest(asked.cpu_cores, asked.memory_bytes, asked.gpus)
                await self._trials.note_pod(trial, uid, used, list(pod.runtime_ids))
            self._trial_pods[uid] = pod, meter

    async def _record_nodes(self) -> None:
        cache = self._inventory.nodes
        views = [view for uid, view in cache.views.items() if uid not in cache.deleted]
        self._kubelet_of = {node.id: kubelet for node, kubelet in views if kubelet}
        present = {node.id: node for node, _ in views}
        for name in self._stored_nodes.keys() - present.keys():
            await self._nodes.remove(self._stored_nodes[name])
        for name, node in present.items():
            try:
                if node != self._stored_nodes.get(name):
                    await self._nodes.add(node, source=_SOURCE)
            except InvalidInputError as error:
                log.warning("cannot record node %s: %s", name, error)
        self._stored_nodes = present

    async def _ask_kubelets(self, seconds: float) -> _Readings:
        await asyncio.sleep(seconds)
        readings: _Readings = {}
        slots = asyncio.Semaphore(_KUBELETS_AT_ONCE)

        async def ask(node: str) -> None:
            if (kubelet := self._kubelet_of.get(node)) is None:
                return
            try:
                # The deadline is the round's, so that dead nodes cannot delay the heartbeats.
                async with asyncio.timeout(2 * seconds), slots:
                    body = await self._kubelets.summary(*kubelet)
                readings.update(read_summary(body))
                self._silent_nodes.discard(node)
            except (TrimtabError, TimeoutError, ValueError) as error:
                if node not in self._silent_nodes:
                    log.warning("the pods on %s are not measured: %r", node, error)
                self._silent_nodes.add(node)

        self._silent_nodes &= self._nodes_in_use
        await asyncio.gather(
            *map(ask, sorted(self._nodes_in_use, key=self._silent_nodes.__contains__))
        )
        return readings
