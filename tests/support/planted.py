"""Plants secrets with `run`, `tune` and `apply`, and looks for them wherever Trimtab keeps things.

tests/cli/backup/stored/planted/0.1.0.zip holds what `plant` left in a home of that release.
"""

import asyncio
import copy
import json
import subprocess
import zipfile

import nats
from bson.raw_bson import DEFAULT_RAW_BSON_OPTIONS
from pymongo import MongoClient

from tests.manifests.cpe.manifests import benchmark, items, job_spec

JOB, SEARCH, PLAIN_SEARCH, BENCHMARK = (f"planted/{n}" for n in ("job", "search", "plain", "bench"))
SECRETS = {
    "flag": "flag-7Hq2-walrus",
    "url": "url-3Kd9-pelican",
    "token": "token-8Wm4-ferret",
    "manifest": "manifest-5Tz1-heron",
    "choice": "choice-2Vb6-marten",
    # Nothing about its name or its shape gives it away.
    "variable": "variable-9Rx3-otter",
}
ENVIRONMENT = {"HF_TOKEN": SECRETS["token"], "NOTHING_SPECIAL": SECRETS["variable"]}
_URL = f"postgres://me:{SECRETS['url']}@db/runs"
_ARGUMENTS = (f"--api-key={SECRETS['flag']}", _URL, SECRETS["token"])
_CHOICE = f"redis://:{SECRETS['choice']}@cache"
# It prints the secrets, and scores a checksum of them, which shows that it was given the real ones.
_SCRIPT = (
    'echo "given ${1#*=} $2 $HF_TOKEN"; '
    'echo score=$(printf %s "$1$2$3$4$HF_TOKEN$NOTHING_SPECIAL" | cksum | cut -d" " -f1)'
)
_FAIL_ONCE = '; test {n} != 1 || { echo "refused $HF_TOKEN ${1#*=}"; exit 1; }'


def _checksum(*words):
    text = "".join([*words, *ENVIRONMENT.values()])
    done = subprocess.run(["cksum"], input=text, text=True, capture_output=True, check=True)
    return int(done.stdout.split()[0])


SCORES = {
    SEARCH: _checksum(*_ARGUMENTS, _CHOICE),
    PLAIN_SEARCH: _checksum(),
    BENCHMARK: _checksum(*_ARGUMENTS[:2], SECRETS["manifest"], _CHOICE),
}


def caller_of(stack):
    """A shell with the planted variables, and none of the developer's."""
    caller = copy.copy(stack)
    caller.environment = {"PATH": "/usr/bin:/bin", "TRIMTAB_HOME": str(stack.home), **ENVIRONMENT}
    return caller


def tune(caller, name, trials, *flags, **options):
    search = ("--name", name, "--param", "n=1,2,3,4,5,6", "--maximize", "score", "--trials", trials)
    command = ("sh", "-c", _SCRIPT + "; : {n}")
    if name == SEARCH:
        search += ("--param", f"cache={_CHOICE}")
        command = ("sh", "-c", _SCRIPT + _FAIL_ONCE, "sh", *_ARGUMENTS, "{cache}")
    search += ("--algorithm", "grid", *flags)
    return caller.cli("tune", *search, "--", *command, cwd="/", **options)


def apply(caller, *flags):
    arguments = f'set -- {_ARGUMENTS[0]} {_URL} "$DB_PASSWORD" {{{{ .cache }}}}'
    spec = job_spec(f'{arguments}; echo "$DB_PASSWORD"; {_SCRIPT}')
    spec += f"      env:\n      - name: DB_PASSWORD\n        value: {SECRETS['manifest']}\n"
    iteration = {"iterations": items(cache=[_CHOICE])}
    manifest = benchmark(BENCHMARK, benchmarkSpec=spec, iteration=iteration).decode()
    return caller.cli("apply", "-f", "-", *flags, input=manifest, cwd="/")


def plant(stack):
    """Returns all that the commands printed."""
    caller = caller_of(stack)
    done = [
        caller.cli("run", "--name", JOB, "--", "true", *_ARGUMENTS[:2], "--token", _ARGUMENTS[2]),
        tune(caller, SEARCH, 2),
        tune(caller, PLAIN_SEARCH, 1),
        apply(caller, "--wait"),
    ]
    return [each.stdout + each.stderr for each in done]


def found_in(places, secrets=SECRETS):
    """`places` are pairs of a name and what is there."""
    return {
        (place, kind)
        for place, content in places
        for kind, secret in secrets.items()
        if (secret.encode() in content if isinstance(content, bytes) else secret in str(content))
    }


def documents(stack):
    with MongoClient(stack.mongo_url) as client:
        database = client.get_database("trimtab", DEFAULT_RAW_BSON_OPTIONS)
        names = database.list_collection_names()
        return [(name, bytes(each.raw)) for name in names for each in database[name].find()]


def stream(stack):
    async def read():
        connection, found = await nats.connect(stack.nats_url), []
        jetstream, sequence = connection.jetstream(), 0
        try:
            while True:
                message = await jetstream.get_msg("TRIMTAB", sequence + 1, "trimtab.>", next=True)
                sequence = message.seq
                found.append((message.subject, message.data))
        except nats.js.errors.NotFoundError:
            return found
        finally:
            await connection.close()

    return asyncio.run(read())


def files(*folders):
    return [(str(f), f.read_bytes()) for each in folders for f in each.rglob("*") if f.is_file()]


def members(archive):
    with zipfile.ZipFile(archive) as opened:
        return [(name, opened.read(name)) for name in opened.namelist()]


def publish(stack, event_type, subject, data):
    async def send():
        connection = await nats.connect(stack.nats_url)
        event = {"id": "planted", "type": event_type, "subject": subject, "data": data}
        at = f"trimtab.{event_type}.{subject.replace('/', '.')}"
        await connection.jetstream().publish(at, json.dumps(event).encode())
        await connection.close()

    asyncio.run(send())
