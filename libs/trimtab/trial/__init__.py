"""The job's side of a trial: it reports steps and settings, silences trackers, and stops.

Every Python that a trial starts runs `install` before the script. The other side, which guards the
job's files and works out its throughput, is `trimtab_cli.trial`.
"""

import errno
import json
import os
import shutil
from typing import Any

from trimtab import settings
from trimtab.integrations._wrapping import intercept
from trimtab.trial.losses import Losses
from trimtab.trial.reporter import Reporter
from trimtab.trial.trackers import silence_trackers
from trimtab_core.trials import MEASURED_VARIABLE


def install() -> None:
    plan = json.loads(os.environ[MEASURED_VARIABLE])
    reporter = Reporter(plan["socket"], plan["steps"], Losses())
    silence_trackers(plan["folder"], reporter.tell_of_tracker)
    settings.install(reporter.tell_of_setting)
    reporter.follow_steps()
    if plan["is_guarded"]:
        for name in ("rename", "replace"):
            intercept(os, name, _rename)


def _rename(original: Any, /, src: Any, dst: Any, **options: Any) -> None:
    """An overlay cannot rename a folder that was there before, nor move files out of itself."""
    try:
        original(src, dst, **options)
    except OSError as error:
        if error.errno != errno.EXDEV or options:
            raise
        src, dst = os.fsdecode(src), os.fsdecode(dst)
        beside = f"{dst.rstrip('/')}.{os.getpid()}.moving"
        if os.path.isdir(src) and not os.path.islink(src):  # noqa: PTH112, PTH114
            shutil.copytree(src, beside, symlinks=True)
            original(beside, dst)
            shutil.rmtree(src)
        else:
            shutil.copy2(src, beside, follow_symlinks=False)
            original(beside, dst)
            os.remove(src)  # noqa: PTH107
