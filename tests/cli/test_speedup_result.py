"""How a speedup's result reads."""

import pytest

from trimtab_cli.show.speedups import print_speedup
from trimtab_protos.trimtab.collector.v1 import Cure, Finding
from trimtab_protos.trimtab.optimizer.v1 import Experiment, Rejection, Speedup, SpeedupResult


@pytest.mark.parametrize(
    ("rejection", "warns"),
    [
        (Rejection("num_workers", "its stream does not shard itself"), True),
        (Rejection("num_workers=2", "no clear gain (1.01x)"), False),
    ],
)
def test_advice_to_make_a_change_that_was_refused_comes_with_a_warning(rejection, warns, capsys):
    finding = Finding("data_loader", advice="Use workers.", cures=[Cure("num_workers", "4")])
    result = SpeedupResult(1.0, [1.0, 1.0], findings=[finding], rejections=[rejection])
    print_speedup(Experiment(job="team/train", speedup=Speedup(result=result)))
    assert ("Use workers. Do not change num_workers" in capsys.readouterr().out) == warns
