"""Jobs' output as it was printed, in a `LogStore` or in an S3-compatible store."""

from collections.abc import Iterable
from datetime import timedelta
from typing import TYPE_CHECKING

from trimtab_core.errors import InvalidInputError, NotFoundError, UnavailableError
from trimtab_manifests.cpe.names import check_name
from trimtab_optimizer.benchmarks.log_stores import LogStore
from trimtab_optimizer.benchmarks.settings import BenchmarkSettings

if TYPE_CHECKING:
    from obstore.store import S3Store

_S3_SECONDS = 30


def log_key(benchmark: str, cluster: str, job: str, pod: str) -> str:
    parts = {"benchmark": benchmark, "cluster": cluster, "job": job, "pod": pod}
    return "/".join(check_name(text, field, 250) for field, text in parts.items()) + ".log"


class RawLogs:
    """Keys come from `log_key`. What the bucket does not take goes to the `LogStore`."""

    def __init__(self, settings: BenchmarkSettings, log_store: LogStore) -> None:
        self.cluster = settings.cluster_id
        self._log_store = log_store
        self._bucket = _bucket(settings) if settings.s3_bucket else None

    async def put(self, key: str, log: bytes) -> str | None:
        """Returns a note if the bucket refused the log. Raises `OSError` if it went nowhere."""
        note = None
        if self._bucket is not None:
            try:
                await self._bucket.put_async(key, log, use_multipart=False)
            except Exception as error:  # obstore raises its own errors and Python's
                # The note is the same for every job, so that a benchmark gets it only once.
                note = (
                    f"raw logs are {self._log_store.place}, as the S3 store did not take them: "
                    f"{type(error).__name__}"
                )
            else:
                await self.delete([key])
                return None
        await self._log_store.put(key, log)
        return note

    async def get(self, key: str) -> bytes:
        if (log := await self._log_store.get(key)) is not None:
            return log
        if self._bucket is not None:
            try:
                return bytes(await (await self._bucket.get_async(key)).bytes_async())
            except FileNotFoundError:
                pass
            except Exception as error:
                raise UnavailableError(
                    f"the S3 store cannot be read: {type(error).__name__}"
                ) from error
        raise NotFoundError(f"there is no raw log {key}")

    async def delete(self, keys: Iterable[str]) -> None:
        """Leaves the bucket alone, which is an archive with its own rules of retention."""
        await self._log_store.delete(keys)


def _bucket(settings: BenchmarkSettings) -> "S3Store":
    from obstore.store import S3Store

    # With all three given, the client never asks a cloud's metadata service for them.
    given = {
        "TRIMTAB_S3_ENDPOINT": settings.s3_endpoint,
        "TRIMTAB_S3_ACCESS_KEY_ID": settings.s3_access_key_id.get_secret_value(),
        "TRIMTAB_S3_SECRET_ACCESS_KEY": settings.s3_secret_access_key.get_secret_value(),
    }
    if missing := [name for name, value in given.items() if not value]:
        raise InvalidInputError(
            f"{', '.join(missing)}: required with a bucket for raw logs; for IBM's store, "
            "create HMAC keys, since an API key is not enough"
        )
    endpoint, key, secret = given.values()
    return S3Store(
        settings.s3_bucket,
        endpoint=endpoint,
        region=settings.s3_region,
        access_key_id=key,
        secret_access_key=secret,
        virtual_hosted_style_request=False,
        client_options={"allow_http": True, "timeout": timedelta(seconds=_S3_SECONDS)},
        retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=_S3_SECONDS)},
    )
