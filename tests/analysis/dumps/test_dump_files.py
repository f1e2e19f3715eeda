"""Dumps as files: their forms and names, what is no hang, and what is refused."""

import gzip
import json
import os
import pickle
import shutil

import pytest

from tests.analysis.dumps.simulated import Job
from tests.analysis.kineto import Rank
from trimtab.errors import InvalidInputError
from trimtab_analysis import diagnose_files


def hung(**shape):
    job = Job(**shape)
    job.host_stops[1] = job.somewhere(1, "_reduce_scatter_base")
    return job.run()


def gist(*paths):
    return [(each.cause, each.ranks) for each in diagnose_files(paths).findings]


@pytest.mark.parametrize(
    "name", ["_dump_{}", "trace_{}.json", "rank{}_of_8.pkl", "job7_{}", "dump_{}_20260301.pkl"]
)
def test_dumps_are_found_by_their_content_beside_other_files(tmp_path, name):
    hung().write(tmp_path, name=name)
    (tmp_path / "train.log").write_text("step 1\n")
    (tmp_path / "config.json").write_text('{"collective_seq_id": 2}')
    assert gist(tmp_path) == gist(*tmp_path.glob(name.format("?"))) == [("hang", [1])]


def test_packed_dumps_in_a_folder_for_each_host_give_the_users_line(tmp_path):
    job = hung()
    for host in range(2):
        for file in list(job.write(tmp_path / f"node{host}", job.ranks[host::2]).iterdir()):
            file.with_suffix(".gz").write_bytes(gzip.compress(file.read_bytes()))
            file.unlink()
    (finding,) = diagnose_files([tmp_path]).findings
    assert [(each.function, each.line) for each in finding.where] == [
        ("train_step", 31),
        ("<module>", 80),
    ]
    assert finding.stack[0] == "/home/ada/train.py:80 in <module>"
    assert "reduce_scatter_base" in finding.evidence[0]


def test_no_hang_is_claimed_only_for_the_ranks_that_were_dumped(tmp_path):
    job = Job().run()
    assert diagnose_files([job.write(tmp_path / "all")]).state == "healthy"
    some = diagnose_files([job.write(tmp_path / "some", range(6), only_active=True)])
    assert (some.state, some.findings) == ("unknown", [])
    assert "no dump of ranks 6-7" in some.notes[-1]


def test_a_few_dumps_of_many_blame_no_rank(tmp_path):
    assert gist(hung().write(tmp_path, [0])) == [("hang", [])]


def test_dumps_taken_while_the_job_ran_on_blame_no_rank(tmp_path):
    for rank in range(8):
        job = Job()
        job.device_stops = [25 + 9 * rank] * 8
        job.run().write(tmp_path, [rank])
    diagnosis = diagnose_files([tmp_path])
    assert (diagnosis.state, diagnosis.findings) == ("unknown", [])


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [({"tensor": 4, "data": 1}, {}, "other members"), ({}, {"start_seconds": 2e9}, "apart")],
)
def test_dumps_of_two_jobs_are_refused(tmp_path, shape, options, reason):
    hung().write(tmp_path, range(4))
    hung(**shape).write(tmp_path, range(4, 8), **options)
    with pytest.raises(InvalidInputError, match=f"different jobs.*{reason}"):
        diagnose_files([tmp_path])


def test_a_root_whose_broadcasts_finished_alone_still_waits_for_the_absent_rank(tmp_path):
    job = hung()
    job.write(tmp_path, only_active=True)
    dump = job.dump(0, only_active=True)
    group = dump["entries"][0]["pg_id"]
    for count in dump["pg_status"][str(group)]:
        dump["pg_status"][str(group)][count] += 3
    for entry in dump["entries"]:
        entry["collective_seq_id"] += 3 * (entry["pg_id"] == group)
    (tmp_path / "nccl_trace_rank_0").write_bytes(pickle.dumps(dump))
    assert gist(tmp_path) == [("hang", [1])]


def test_two_dumps_of_one_rank_are_refused(tmp_path):
    with pytest.raises(InvalidInputError, match="both are of rank 0"):
        diagnose_files([hung().write(tmp_path / "one"), hung().write(tmp_path / "other")])


@pytest.mark.parametrize("only_active", [False, True])
def test_the_parts_of_a_finished_batch_of_transfers_are_not_taken_for_a_wait(tmp_path, only_active):
    for rank in range(2):
        names = [f"send {rank}->{1 - rank}", f"recv {rank}<-{1 - rank}", "coalesced"]
        entries = [
            {
                "process_group": ["0", "default_pg"],
                "profiling_name": f"nccl:{name}",
                "collective_seq_id": 0,
                "p2p_seq_id": 1,
                "op_id": min(at + 1, 2),
                "is_p2p": True,
                "state": "completed" if name == "coalesced" else "scheduled",
            }
            for at, name in enumerate(names[: 3 - only_active])
        ]
        status = {"last_enqueued_collective": "1", "last_completed_collective": "1"}
        dump = {"pg_config": {"0": {"ranks": "[]"}}, "pg_status": {"0": status}, "entries": entries}
        (tmp_path / f"{rank}.json").write_text(json.dumps(dump))
    assert diagnose_files([tmp_path]).state == "healthy"


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_that_would_run_code_is_refused_and_runs_none(tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    hung().write(tmp_path)
    (tmp_path / "nccl_trace_rank_3").write_bytes(pickle.dumps([MakesAFolder()], protocol))
    with pytest.raises(InvalidInputError, match=r"rank_3: .*could run code"):
        diagnose_files([tmp_path])
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\x80\x02}(X\x07\x00\x00\x00entr",
        b"\x80\x02]r\xff\xff\xff\x7f.",
        b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.",
        b'{"entries": ' + b"[" * 200_000,
        b'{"entries": [{"profiling_name": "nccl:all_reduce", "collective_seq_id": 1e999}]}',
        b'{"entries": [[]], "pg_config": 3}',
        b'{"pg_config": {"0": {"ranks": "[0, 99999999999]"}}}',
    ],
    ids=lambda data: repr(data[:24]),
)
def test_a_damaged_dump_is_refused_by_its_name(tmp_path, data):
    (hung().write(tmp_path) / "nccl_trace_rank_3").write_bytes(data)
    with pytest.raises(InvalidInputError, match="nccl_trace_rank_3: "):
        diagnose_files([tmp_path])


def test_a_name_must_give_a_rank_that_fits_the_dump(tmp_path):
    file = hung().write(tmp_path, [0]) / "nccl_trace_rank_0"
    with pytest.raises(InvalidInputError, match="not in its group"):
        diagnose_files([file := file.rename(tmp_path / "dump_7")])
    with pytest.raises(InvalidInputError, match="gives no rank"):
        diagnose_files([file.rename(tmp_path / "dump")])


def test_a_mistyped_name_is_not_taken_for_a_rank_without_a_dump(tmp_path):
    files = [*hung().write(tmp_path, range(7)).iterdir(), tmp_path / "nccl_trace_rnak_7"]
    with pytest.raises(InvalidInputError, match="rnak_7: cannot be read"):
        diagnose_files(files)


def test_traces_beside_dumps_are_said_to_be_unread(tmp_path):
    trace = Rank().write(tmp_path / "rank0_trace.json")
    dumps = hung().write(tmp_path / "comm_trace")
    assert diagnose_files([dumps]).notes == []
    assert str(trace) in diagnose_files([tmp_path]).notes[-1]


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_an_archive_is_to_be_unpacked(tmp_path, form):
    shutil.make_archive(tmp_path / "packed", form, hung().write(tmp_path / "dumps"))
    with pytest.raises(InvalidInputError, match="unpack it"):
        diagnose_files(list(tmp_path.glob("packed*")))


def test_a_dump_that_is_too_old_is_not_called_damaged(tmp_path):
    dump = {"entries": [], "version": "1.4", "pg_config": {0: [0, 1]}}
    (tmp_path / "nccl_trace_rank_0").write_bytes(pickle.dumps(dump))
    with pytest.raises(InvalidInputError, match=r"from PyTorch 2\.4 on"):
        diagnose_files([tmp_path])


def test_a_host_whose_dumps_lie_deeper_is_not_taken_for_missing(tmp_path):
    job = hung()
    (tmp_path / "node0").mkdir()
    job.write(tmp_path / "node0" / "logs", job.ranks[:4])
    job.write(tmp_path / "node1", job.ranks[4:])
    assert gist(tmp_path) == [("hang", [1])]


def test_every_rank_without_a_dump_is_named_as_a_suspect(tmp_path):
    (finding,) = diagnose_files([hung().write(tmp_path, [0, 2, 3, 4, 5, 7])]).findings
    assert finding.ranks == [1]
    assert "There is no dump of rank 6, which may be at fault as well." in finding.evidence
