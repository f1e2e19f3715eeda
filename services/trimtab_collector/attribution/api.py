"""The operations of attribution, each of which is both an RPC and an event."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import betterproto2

from trimtab_collector.attribution import mappings
from trimtab_collector.attribution.claims import Claims
from trimtab_collector.attribution.mappings import Change
from trimtab_collector.attribution.nodes import Nodes
from trimtab_core.errors import InvalidInputError
from trimtab_protos.trimtab.collector import v1 as api
from trimtab_runtime.access import Access, allow
from trimtab_runtime.delivery.consumer import EventHandler
from trimtab_runtime.events import Event

_Request = TypeVar("_Request", bound=betterproto2.Message)
# Takes the request, and the time if it came as an event.
_Operation = Callable[[Any, datetime | None], Awaitable[None]]

# An event from further ahead would outrank every honest one until then.
_MAX_CLOCK_LEAD = timedelta(hours=1)


class AttributionApi(api.AttributionBase):
    def __init__(self, claims: Claims, nodes: Nodes) -> None:
        self._claims = claims
        # By the event's type.
        self.event_handlers: dict[str, EventHandler] = {}
        self._map(mappings.associate_allocation_container, api.AllocationContainer)
        self._map(mappings.disassociate_allocation_container, api.AllocationContainer)
        self._map(mappings.associate_allocation_task, api.AllocationTask)
        self._map(mappings.disassociate_allocation_task, api.AllocationTask)
        self._map(mappings.associate_container_runtime_id, api.ContainerRuntimeId)
        self._map(mappings.associate_container_gpu, api.ContainerGpu)
        self._map(mappings.disassociate_container_gpu, api.ContainerGpu)
        self._map(mappings.associate_experiment_id_labels, api.ExperimentLabels)
        self._map(mappings.disassociate_experiment_id_labels, api.ExperimentLabels)
        self._map(mappings.associate_job_experiment, api.JobExperiment)
        self._map(mappings.disassociate_job_experiment, api.JobExperiment)
        self._map(mappings.add_allocation_resources, api.AllocationResources)
        self._map(mappings.remove_allocation_resources, api.AllocationResources)
        self._offer("add_node", api.Node, nodes.add)
        self._offer("remove_node", api.Node, nodes.remove)

    def _map(self, decide: Callable[[_Request], Change], request_type: type[_Request]) -> None:
        async def apply(request: _Request, time: datetime | None) -> None:
            await self._claims.apply(decide(request), time)

        self._offer(decide.__name__, request_type, apply)

    def _offer(self, name: str, request_type: type[_Request], operation: _Operation) -> None:
        """Fill in the generated base's method of this name, and add its event."""

        # A scheduler makes these calls for every container, which would drown the record.
        @allow(Access.ADMIN, recorded=False)
        async def on_call(message: _Request) -> api.Attributed:
            await operation(message, None)
            return api.Attributed()

        async def on_event(event: Event) -> None:
            if event.time > datetime.now(UTC) + _MAX_CLOCK_LEAD:
                raise InvalidInputError("time: is over an hour ahead; set the publisher's clock")
            await operation(event.data_as(request_type), event.time)

        setattr(self, name, on_call)
        self.event_handlers[f"attribution.{name}"] = on_event
