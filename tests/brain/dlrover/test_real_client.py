"""DLRover's own client classes through a job's life. `make test-dlrover` installs them."""

import json
from types import SimpleNamespace

import pytest

from tests.support.brain import GIB, unique


@pytest.fixture(scope="module")
def dlrover(stack):
    """The client connects as it is imported, so the address must be set before that."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DLROVER_BRAIN_SERVICE_ADDR", stack.address("brain-service"))
        patch.setenv("no_grpc_proxy", "127.0.0.1")
        from dlrover.proto import brain_pb2
        from dlrover.python.brain import client
        from dlrover.python.common import comm, node
        from dlrover.python.common.global_context import Context
        from dlrover.python.master.resource import brain_optimizer, job
        from dlrover.python.master.stats import reporter, training_metrics

        assert client.GlobalBrainClient.BRAIN_CLIENT.available()
        context = Context.singleton_instance()
        context.auto_worker_enabled = context.auto_ps_enabled = True
        context.seconds_interval_to_change_ps = -1
        yield SimpleNamespace(
            messages=brain_pb2,
            client=client,
            comm=comm,
            node=node,
            optimizer=brain_optimizer,
            job=job,
            reporter=reporter,
            metrics=training_metrics,
        )


class Master:
    """The parts of DLRover's master that talk to the Brain, for one job."""

    def __init__(self, dlrover, name):
        self.dlrover, self.name, self.uuid = dlrover, name, unique()
        self.meta = dlrover.client.JobMeta(self.uuid, name, "test", "cluster", "ada")
        self.client = dlrover.client.GlobalBrainClient.BRAIN_CLIENT
        self.reporter = dlrover.reporter.BrainReporter(self.meta)
        groups = [dlrover.node.NodeGroupResource.new_empty() for _ in range(2)]
        self.optimizer = dlrover.job.PSJobResourceOptimizer(*groups, "cluster", self.uuid)
        assert isinstance(
            self.optimizer._resource_optimizer, dlrover.optimizer.BrainResoureOptimizer
        )
        self.reporter.report_job_meta()
        self.reporter.report_job_type("ParameterServerStrategy")

    def create(self):
        resource = self.optimizer.init_job_resource(self.dlrover.job.JobResource())
        self.reporter.report_job_resource(resource)
        return figures(resource.node_group_resources)

    def use(self, **roles):
        """The reporter's own method for this raises before it sends anything."""
        messages = self.dlrover.messages
        report = self.dlrover.client.init_job_metrics_message(self.meta)
        report.metrics_type = messages.MetricsType.Runtime_Info
        report.runtime_info.speed = 2 * len(roles["worker"])
        for role, pods in roles.items():
            for number, (cores, gib) in enumerate(pods):
                report.runtime_info.running_pods.add(
                    pod_name=self.pod(role, number), cpu_usage=cores, mem_usage=gib * GIB
                )
        for _ in range(6):
            self.client.report_metrics(report)

    def pod(self, role, number):
        return f"{self.name}-edljob-{role}-{number}"

    def kill(self, role, mib):
        """Returns the memory that the pod is started again with."""
        resource = self.dlrover.node.NodeResource(4, mib)
        node = self.dlrover.node.Node(role, 0, resource, name=self.pod(role, 0))
        self.optimizer.adjust_oom_resource(node)
        return node.config_resource.memory

    def next_plan(self):
        plan = self.optimizer.get_job_resource_plan()
        pods = {name: (pod.cpu, pod.memory) for name, pod in plan.node_resources.items()}
        return figures(plan.node_group_resources) | pods


def figures(groups):
    return {r: (g.count, g.node_resource.cpu, g.node_resource.memory) for r, g in groups.items()}


def test_a_jobs_life_and_the_job_after_it(dlrover, client):
    name = unique()
    master = Master(dlrover, f"{name}-20261223")
    assert master.create() == {"worker": (1, 12, 16384), "ps": (4, 12, 16384)}
    metrics, comm = dlrover.metrics, dlrover.comm
    master.reporter.report_training_hyper_params(metrics.TrainingHyperParams(64, 2, 0))
    master.reporter.report_model_info(comm.ModelInfo(comm.TensorStats(7, 9000), comm.OpStats(300)))
    master.reporter.report_customized_data({"team": "ads"})

    # The master doubles a killed pod's memory itself, so small pods show what the Brain adds.
    after_oom = 16384 + 4 * 10**9 // 2**20
    assert master.kill("worker", 8192) == 16384
    assert master.optimizer._worker_resource.node_resource.memory == after_oom

    master.use(worker=[(2.5, 20)], ps=[(2.5, 5)] * 4)
    assert master.next_plan() == {"worker": (4, 4, 24576)}
    assert master.next_plan() == {"ps": (0, 7, 6144)}

    master.use(worker=[(2.5, 20)] * 4, ps=[(4, 5)] * 4)
    assert master.next_plan() == {"worker": (10, 4, 24576)}
    master.use(worker=[(2.5, 20)] * 10, ps=[(5, 5)] * 4)
    assert master.next_plan() == {"worker": (14, 4, 24576)}

    master.use(worker=[(2.5, 20)] * 16, ps=[(11, 15), (5, 5), (5, 5), (5, 5)])
    assert master.next_plan() == {master.pod("ps", 0): (22, 24576)}
    master.kill("ps", 16384)
    assert master.optimizer._ps_resource.node_resource.memory == 30720

    master.reporter.report_job_exit_reason("Completed")
    stored = json.loads(master.client.get_job_metrics(master.uuid).job_metrics)
    assert (stored["ExitReason"], stored["CustomizedData"]) == ("Completed", '{"team": "ads"}')
    assert json.loads(stored["HyperParamsFeature"]) == {"batch_size": 64, "epoch": 2}
    assert json.loads(stored["ModelFeature"])["total_variable_size"] == 9000
    assert [(p.stage.removeprefix("job_stage_"), *p.algorithms) for p in client.plans(master.uuid)][
        ::-1
    ] == [
        ("create", "worker_create", "ps_cold_create"),
        ("create", "worker_create_oom"),
        ("worker_initial", "worker_running"),
        ("ps_initial", "ps_init_adjust"),
        ("worker_initial", "worker_running"),
        ("worker_running", "worker_running"),
        ("ps_running", "hot_ps"),
        ("ps_initial", "ps_oom"),
    ]

    second = Master(dlrover, f"{name}-20261224")
    assert second.create() == {"worker": (1, 3, 30720), "ps": (3, 10, 18432)}
    assert Master(dlrover, unique()).create()["worker"] == (1, 12, 16384)


def test_the_masters_shifted_job_meta_relates_nothing(dlrover):
    namespace = unique()

    def master():
        made = Master(dlrover, unique())
        made.uuid = unique()
        # Exactly as JobMetricCollector builds it.
        made.meta = dlrover.reporter.JobMeta(made.uuid, namespace, "cluster", "ada")
        made.reporter = dlrover.reporter.BrainReporter(made.meta)
        made.optimizer.update_job_uuid(made.uuid)
        made.reporter.report_job_meta()
        return made

    first = master()
    first.use(worker=[(1, 1)], ps=[(1, 1)])
    first.reporter.report_job_exit_reason("Completed")
    assert master().create() == {"worker": (1, 12, 16384), "ps": (4, 12, 16384)}


def test_the_method_without_a_stage_is_answered(dlrover):
    optimizer = dlrover.optimizer.BrainResoureOptimizer(unique(), None)
    plan = optimizer.generate_resource_plan_with_optimizer({"optimizer.ps.cold.replica": "2"})
    assert plan.resource.task_group_resources["ps"].count == 2
