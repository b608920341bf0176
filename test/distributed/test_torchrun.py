"""Real torchrun jobs on gloo: 4 ranks, killed; 3 ranks, killed; 2 ranks."""

import json
from pathlib import Path

import pytest
import rank_program
import torch
from launching import run_once
from rank_program import WORLD_SIZES

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return run_once(Path(__file__).with_name("launch_jobs.py"), tmp_path_factory)


@pytest.fixture
def got(folder):
    def by_rank(name, job=0):
        paths = [folder / f"job{job}-rank{rank}.json" for rank in range(WORLD_SIZES[job])]
        assert all(map(Path.exists, paths)), (folder / f"job{job}.log").read_text()
        return [json.loads(path.read_text()).get(name) for path in paths]

    return by_rank


def global_batches(ranks):
    steps = zip(*(rank["log"] for rank in ranks), strict=True)
    return [
        sorted((epoch, *pair) for epoch, *batch in step for pair in zip(*batch, strict=True))
        for step in steps
    ]


def test_two_jobs_are_killed_and_the_last_exits_by_itself(folder, got):
    codes = json.loads((folder / "codes").read_text())
    assert [code != 0 for code in codes] == [True, True, False]
    assert all("SIGKILL" in (folder / f"job{job}.log").read_text() for job in range(2))
    assert "by peer" in got("exit", 2)[0]  # And not a timeout.


def test_four_then_three_then_two_ranks_equal_one_uninterrupted_process(got):
    whole = rank_program.Training(rank_program.indexed_graph(1)).run()
    batches = [batch for job in range(3) for batch in global_batches(got("indexed", job))]
    assert batches == global_batches([whole])
    seen = sorted(sample[:2] for batch in batches for sample in batch)
    assert seen == [(epoch, number) for epoch in range(2) for number in range(120)]
    assert got("indexed", 2)[0]["weights"] == pytest.approx(whole["weights"], abs=1e-12)


def test_a_filtered_stream_resumes_exactly_at_its_world_size(got):
    parts = zip(got("stream", 1)[:2], got("stream", 2), got("whole stream", 2), strict=True)
    for before, after, whole in parts:
        assert before["log"][-1][0] == after["log"][0][0] == 1  # Within the second epoch.
        assert before["log"] + after["log"] == whole["log"]
        assert after["weights"] == whole["weights"]


def test_files_keep_their_progress_through_a_distributed_checkpoint(got):
    seen = [item for job in range(3) for rank in got("files", job) for item in rank]
    assert sorted(seen) == [item for file in rank_program.FILES for item in file]


def test_the_example_ends_as_if_it_had_not_been_killed(folder):
    killed, whole = (
        torch.load(folder / name / "checkpoint.pt") for name in ("example", "whole example")
    )
    assert killed["step"] == whole["step"] == 108
    torch.testing.assert_close(killed["model"], whole["model"], atol=1e-4, rtol=1e-4)
    assert float((folder / "job2.log").read_text().split("accuracy ")[-1][:5]) > 0.9


def test_a_graph_may_be_built_before_the_process_group(got):
    assert got("built early") == [[rank, rank + 4] for rank in range(4)]


def test_epochs_end_together_also_after_a_break(got):
    for rank, result in enumerate(got("uneven")):
        own = list(range(rank, 80, 4))
        pairs = [own[start : start + 2] for start in range(0, 8, 2)]
        assert result["epochs"][0] == result["epochs"][3] == own[:7]
        assert result["epochs"][1] == (pairs if rank != 2 else [*pairs[:3], [26]])
        assert result["epoch"] == 2
    assert got("before a prefetch") == [list(range(rank, 40, 4)) for rank in range(4)]


def test_uneven_files_and_skipped_failures_give_equal_steps(got):
    files = rank_program.FILES
    own = [[*files[0], *files[4]], [*files[1], *files[5]], [*files[2]], [*files[3]]]
    assert got("uneven files") == [items[:6] for items in own]
    kept = [[x for x in range(rank, 40, 4) if x not in (1, 5)] for rank in range(4)]
    assert got("skips") == [items[:8] for items in kept]


def test_a_loop_inside_another_may_be_left_at_any_time(got):
    assert got("nested loops") == [[[rank + 4 * n, rank] for n in range(3)] for rank in range(4)]


def test_all_ranks_roll_into_the_next_epoch_together(got):
    assert got("resume at the end") == [[[r, r + 4], [r, r + 4], 1] for r in range(4)]


@pytest.mark.parametrize(
    ("name", "culprit", "own", "told"),
    [
        ("loader error", 1, "ZeroDivisionError", "rank 1 failed with ZeroDivisionError"),
        ("plan error", 1, "RuntimeError: to_device", "rank 1 failed with RuntimeError"),
        ("empty rank", 3, "ValueError: rank 3 of 4 has nothing", "rank 3 failed with ValueError"),
        ("step error", 2, "ZeroDivisionError: in the step", "rank 2 has left the loop"),
        ("other seeds", None, None, "shard different inputs"),
        ("other epochs", None, None, "different epochs"),
    ],
)
def test_one_ranks_failure_is_an_error_on_all(got, name, culprit, own, told):
    for rank, text in enumerate(got(name)):
        assert text.startswith(own) if rank == culprit else told in text


def test_a_ranks_death_is_an_error_on_the_others(got):
    assert all("another rank has died" in text for text in got("death", 1)[::2])


def test_tensor_parallel_peers_read_the_same(got):
    even, odd = [list(range(0, 18, 2)), 2], [list(range(3, 20, 2)), 2]
    assert got("tensor parallel") == [even, even, odd, odd]


def test_mistakes_warn_once_at_the_users_line(got):
    texts = {"unsharded": "no .shard()", "unsynced": ".sync_ranks()", "same files": ".shuffle()"}
    for name, text in texts.items():
        for ((message, file),) in got(name):
            assert text in message and file == "rank_program.py"
    assert got("fine") == got("shuffled files") == [[]] * 4


def test_a_checkpoint_refuses_ranks_that_lose_and_repeat_items(got):
    for result in got("checkpoints"):
        assert "rank 1 has shuffle(seed=1" in result["seeds"]
        assert "rank 1 has source(length=13)" in result["lengths"]
        assert "rank 0 is in 1 and rank 1 in 0" in result["epochs"]
        assert result["own data"] == result["own draws"] == result["uneven"] == 4


def test_ranks_meet_in_a_store_that_has_outlived_others(got):
    assert got("restarted") == [[rank, rank + 4] for rank in range(4)]


def test_any_stateful_object_gets_its_own_state_but_keeps_its_world_size(got):
    assert got("foreign") == [True] * 4
    assert all("saved by 4 ranks, and there are 3" in text for text in got("foreign", 1))


def test_a_state_that_cannot_be_saved_hangs_nobody(got):
    texts = got("unsaveable")
    assert texts.pop(1).startswith("TypeError")
    assert all("rank 1 could not give its state" in text for text in texts)
