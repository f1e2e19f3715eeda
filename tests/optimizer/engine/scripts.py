"""Shell commands for trials that a test can hold up and count."""

from tests.support.stack import has_ended
from tests.support.waiting import wait_for


class Gate:
    """Trials with x of `first_held` or more wait, with a child and a daemon, until it opens."""

    def __init__(self, folder, first_held=1):
        self._folder = folder
        self.command = [
            "sh",
            "-c",
            f"""cd {folder}; echo {{x}} >> starts
            if [ {{x}} -ge {first_held} ] && [ ! -e open ]; then
                daemon=$(setsid sleep 600 > /dev/null 2>&1 & echo $!)
                sleep 600 & echo $$ $! $daemon >> pids
                while [ ! -e open ]; do sleep 0.1; done
            fi
            echo y={{x}}""",
        ]

    def starts(self):
        return self._numbers("starts")

    def pids(self, trials):
        """Waits until that many trials have been held."""
        wait_for(lambda: len(self._numbers("pids")) >= 3 * trials)
        return self._numbers("pids")

    def open(self):
        (self._folder / "open").touch()

    def left_running(self):
        return [pid for pid in self._numbers("pids") if not has_ended(pid)]

    def _numbers(self, name):
        file = self._folder / name
        return [int(word) for word in file.read_text().split()] if file.exists() else []


def grid(client, command, count, **options):
    """A search over x from 1 to `count`, in order, with each trial run once."""
    options = {"maximize": "y", "algorithm": "grid", "confirmations": 0, **options}
    return client.tune(command, {"x": range(1, count + 1)}, **options)


def states(experiment):
    return [trial.state for trial in experiment.trials]


def was_recovered(experiment):
    return "Restarting" in [condition.type for condition in experiment.conditions]
