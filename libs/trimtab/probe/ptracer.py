"""Lets the launcher's py-spy read this process, where Linux's Yama module would forbid it.

Yama's usual setting lets a process be read only by its ancestors, and by one process of its own
choice with that one's descendants. py-spy is the launcher's child, and so no ancestor of ours.
"""

import os

# The launcher's pid. It sets this only where Yama would be in the way.
PTRACER_VARIABLE = "TRIMTAB_PTRACER"
_PR_SET_PTRACER = 0x59616D61


def admit_launcher() -> None:
    launcher = os.environ.get(PTRACER_VARIABLE, "")
    if not launcher.isdecimal():
        return
    try:
        import ctypes
    except ImportError:
        return
    prctl, pid = ctypes.CDLL(None).prctl, ctypes.c_ulong(int(launcher))

    def admit() -> None:
        prctl(_PR_SET_PTRACER, pid, 0, 0, 0)

    admit()
    os.register_at_fork(after_in_child=admit)


def variables_for_job() -> dict[str, str]:
    """What a launcher adds to its command's environment."""
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope") as scope:  # noqa: PTH123
            return {PTRACER_VARIABLE: str(os.getpid())} if scope.read().strip() == "1" else {}
    except OSError:
        return {}
