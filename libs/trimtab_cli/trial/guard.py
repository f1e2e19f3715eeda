"""Keeps a trial from changing the user's files, by the best means that the kernel allows here."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from trimtab_cli.trial import landlock, overlay
from trimtab_core.errors import WrongStateError

NOT_HELD_BACK = (
    "writes to object stores, databases and other servers",
    "mail, chat messages and trackers that Trimtab does not know",
    "work that the job hands to another machine or to a daemon, as with ssh, srun or docker",
    "downloads into the caches of Hugging Face and torch.hub",
)

# The status of a process that could not be guarded, as `env` and `timeout` use it.
NOT_GUARDED = 125
_PREFIX = "trimtab-trial-"
_DISKS = ("ext4", "xfs", "btrfs", "zfs", "f2fs")
_MOST_LISTED = 200
_COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


class Guard:
    """`enter` runs in the job's process before its exec, and the rest in the supervisor."""

    def __init__(self, scratch: Path, command: Sequence[str], cache_folder: str = "") -> None:
        self.scratch = scratch
        # The job writes here for real, and it goes when the trial ends.
        self.folder = scratch / "job"
        self.folder.mkdir()
        self.copy = landlock.copy_in(scratch)
        self._command, self._cache_folder = command, cache_folder

    def variables(self) -> dict[str, str]:
        """Compilers' caches go where the next trial finds them."""
        names = _COMPILER_CACHES if self._cache_folder else ()
        return {name: str(Path(self._cache_folder, name.lower()).absolute()) for name in names}

    def enter(self, environment: dict[str, str]) -> Sequence[str]:
        """Returns the command to run. In a copy, paths into the working directory lead there."""
        here = Path.cwd()
        shared = [self.folder, *_shared_folders(environment, self._cache_folder)]
        try:
            overlay.enter(self.scratch, _named_paths(self._command, environment), shared)
        except OSError as no_overlay:
            os.chdir(here)
            try:
                landlock.enter(self.scratch, shared)
            except OSError as no_landlock:
                raise WrongStateError(
                    "a trial could overwrite the job's files here, since "
                    f"{no_overlay.strerror or no_overlay}, and {no_landlock}; allow user "
                    "namespaces, or run in a copy of the job that may be changed, with --unguarded"
                ) from None
            environment |= {"PWD": str(self.copy), "TMPDIR": str(self.folder)}
            inside = re.compile(f"(^|=){re.escape(str(here))}(?=/|$)")
            moved = (inside.sub(lambda m: f"{m[1]}{self.copy}", word) for word in self._command[1:])
            return [*self._command[:1], *moved]
        return self._command

    @property
    def is_a_copy(self) -> bool:
        return self.copy.exists()

    def held_back_files(self) -> list[str]:
        changed = (p for p in overlay.changed_files(self.scratch) if "/__pycache__/" not in p)
        return sorted(islice(changed, _MOST_LISTED))


def check_guard() -> str:
    """A sentence on how files are guarded here. Raises WrongStateError if they cannot be."""
    tried = subprocess.run(
        [sys.executable, "-P", "-m", __name__], capture_output=True, text=True, check=False
    )
    if tried.returncode:
        raise WrongStateError(tried.stderr.strip())
    return tried.stdout.strip()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for trials to write in. One whose owner was killed is removed by the next."""
    parent = _scratch_parent()
    for old in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), (old / "lock").open() as lock:
            if old.lstat().st_uid == os.geteuid() and not old.is_symlink():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(old)
    scratch = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    with (scratch / "locking").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (scratch / "locking").rename(scratch / "lock")
        try:
            yield scratch
        finally:
            _remove(scratch)


def _scratch_parent() -> Path:
    """An overlay's changes cannot be kept on a network's file system, or on another overlay."""
    kinds = overlay.mounts()
    folders = [Path(each).resolve() for each in (tempfile.gettempdir(), "/var/tmp", "/dev/shm")]
    usable = [each for each in folders if os.access(each, os.W_OK)]

    def kind(folder: Path) -> str:
        return next(kinds[each] for each in (folder, *folder.parents) if each in kinds)

    on_disk = [each for each in usable if kind(each) in _DISKS]
    in_memory = [each for each in usable if kind(each) == "tmpfs"]
    roomy = [each for each in in_memory if shutil.disk_usage(each).free > 2**30]
    return [*on_disk, *roomy, *usable][0]


def _remove(scratch: Path) -> None:
    """An overlay leaves folders that even their owner may not enter."""
    for folder, names, _ in os.walk(scratch):
        for path in (Path(folder, name) for name in names):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(scratch, ignore_errors=True)


def _shared_folders(environment: Mapping[str, str], cache_folder: str) -> list[Path]:
    """Folders whose content is the same whoever fills them, and those that are the trial's own."""
    cache = Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    hugging_face = Path(environment.get("HF_HOME") or cache / "huggingface")
    torch = Path(environment.get("TORCH_HOME") or cache / "torch")
    own = filter(None, (cache_folder, environment.get("TRIMTAB_TRIAL_DIR")))
    folders = (hugging_face / "hub", hugging_face / "datasets", torch / "hub", *map(Path, own))
    found = [each.resolve() for each in folders if os.access(each, os.W_OK) and each.is_dir()]
    return [each for each in found if not Path.cwd().is_relative_to(each)]


def _named_paths(command: Sequence[str], environment: Mapping[str, str]) -> Iterator[Path]:
    """The paths in the command and its variables. Looking at them also wakes an automounter."""
    for text in (*command, *environment.values(), tempfile.gettempdir()):
        if "/" in (path := text.rpartition("=")[2]) and len(path) < 1000 and ":" not in path:
            yield Path(os.path.realpath(path))


if __name__ == "__main__":
    with scratch_folder() as folder:
        guard = Guard(folder, ())
        if not (child := os.fork()):
            try:
                guard.enter({})
            except WrongStateError as error:
                print(error, file=sys.stderr, flush=True)
                os._exit(NOT_GUARDED)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(
            "Trials run in a copy of this folder, and fail if they write outside it, apart from "
            "TMPDIR and /dev/shm."
            if guard.is_a_copy
            else "Whatever a trial writes or deletes on this machine's disks is thrown away."
        )
    sys.exit(status)
