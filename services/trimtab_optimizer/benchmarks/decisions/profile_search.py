"""One job's search for its best profile."""

from trimtab_manifests.cpe.profiles import SearchSpace
from trimtab_protos.trimtab.optimizer.v1 import BenchmarkJob, ProfileRound, ProfileSearch, Reading
from trimtab_search.algorithms import BAYESIAN
from trimtab_search.problem import Observation, Outcome, Problem
from trimtab_search.search import Search

RANDOM_ROUNDS = 5


def choose_next(
    search: ProfileSearch, space: SearchSpace, *, minimize: bool, most_rounds: int, seed: int
) -> None:
    """Set the next run's settings. Slow: keep it off the event loop."""
    # An edit may have changed the space in mid-search.
    same_knobs = (each for each in search.rounds if each.settings.keys() == space.knobs.keys())
    rounds = [each for each in same_knobs if space.space.holds(each.settings)]
    measured = [each for each in rounds if each.value is not None]
    settings = None
    if len(search.rounds) < most_rounds:
        trials = [
            Observation(each.settings, Outcome.FAILED)
            if each.value is None
            else Observation(each.settings, Outcome.MEASURED, (each.value,))
            for each in rounds
        ]
        problem = Problem(space.space, [not minimize], seed, startup_trials=RANDOM_ROUNDS)
        settings = next(iter(Search(BAYESIAN, problem).suggest(trials)), None)
    if settings is None:
        best = (min if minimize else max)(measured, key=lambda x: x.value or 0, default=None)
        settings = best.settings if best else space.space.largest()
        search.is_last_run = True
    search.settings, search.profile = settings, space.profile_text(settings)


def record_run(job: BenchmarkJob, reading: Reading | None) -> None:
    """The result is that of the last run, since the best of the rounds is partly luck."""
    search = job.search
    assert search is not None
    job.reading = reading if search.is_last_run else None
    if not search.is_last_run:
        search.rounds.append(ProfileRound(search.settings, reading.value if reading else None))
    has_value = any(each.value is not None for each in search.rounds)
    is_hopeless = not has_value and len(search.rounds) >= RANDOM_ROUNDS
    search.is_over = search.is_last_run or is_hopeless
