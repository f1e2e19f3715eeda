"""Sends a job's values to a Prometheus Pushgateway."""

import time
from collections.abc import Mapping

import aiohttp

from trimtab_core.errors import UnavailableError
from trimtab_parsers import Result
from trimtab_parsers.pushgateway import CONTENT_TYPE, exposition, grouping_path

_TIMEOUT = aiohttp.ClientTimeout(total=10)


class Pushgateway:
    def __init__(self, url: str) -> None:
        self._url = url

    async def push(
        self,
        kind: str,
        result: Result,
        *,
        job: str,
        benchmark: str,
        cluster: str,
        labels: Mapping[str, str],
    ) -> None:
        """Does nothing without a URL. Raises `UnavailableError` if the push is not taken."""
        if not self._url:
            return
        url = self._url + grouping_path(job, benchmark, cluster, labels)
        body = exposition(kind, result, time.time()).encode()
        try:
            async with aiohttp.request(
                "PUT", url, data=body, headers={"Content-Type": CONTENT_TYPE}, timeout=_TIMEOUT
            ) as reply:
                if not reply.ok:
                    raise UnavailableError(f"the Pushgateway answered with status {reply.status}")
        except (aiohttp.ClientError, TimeoutError) as error:
            # The client's own text has the URL, which may hold a password.
            raise UnavailableError(
                f"the Pushgateway cannot be reached ({type(error).__name__})"
            ) from error
