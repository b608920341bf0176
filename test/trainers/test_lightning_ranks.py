"""Lightning on several ranks. The jobs are in `lightning_scenarios.py`."""

import pytest
import torch
from lightning_runs import assert_exact
from trainer_jobs import flat, global_batches, indexed, is_kept, linear, streamed

import spdl_nodes as sn

pytestmark = pytest.mark.timeout(600)


def test_a_job_killed_on_4_ranks_and_on_3_ends_on_2_as_if_never_stopped(jobs):
    last = jobs["elastic-2"]
    parts = [jobs["elastic-4"], jobs["elastic-3"], [run.batches for run in last]]
    assert [(len(part), len(part[0])) for part in parts] == [(4, 2), (3, 5), (2, 3)]

    # The oracle is a plain loop in one process, with the whole batch.
    layer, graph, expected = linear(), indexed(60, 12), []
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.05, momentum=0.5)
    for _ in range(2):
        for batch in graph:
            expected.append(sorted(batch["id"].tolist()))
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(layer(batch["x"]), batch["labels"]).backward()
            optimizer.step()
        optimizer.param_groups[0]["lr"] /= 2
    weights = torch.nn.utils.parameters_to_vector(layer.parameters()).tolist()

    assert flat(map(global_batches, parts)) == expected
    assert global_batches([run.batches for run in jobs["whole"]]) == expected
    assert last[0].weights == pytest.approx(weights, abs=1e-6)
    assert jobs["whole"][0].weights == pytest.approx(weights, abs=1e-6)


def test_a_filtered_stream_that_is_killed_twice_ends_as_if_never_stopped(jobs):
    runs = zip(*(jobs[n] for n in ("unbroken", "stream-1", "stream-2", "stream-3")), strict=True)
    for whole, first, second, third in runs:
        assert (len(first), len(second)) == (3, 6)
        assert first + second + third.batches == whole.batches
        assert third.weights == whole.weights
    one, other = (run.seen for run in jobs["unbroken"])
    assert len(one) == len(other)
    samples = flat(numbers for epoch, _, numbers in one + other if epoch == 0)
    assert len(samples) == len(set(samples)) > 30


def test_each_rank_resumes_its_own_stream_from_any_hook(jobs):
    for whole, resumed in jobs["stream_from_any_hook"]:
        assert_exact(whole, resumed)


def test_a_stream_on_other_ranks_is_refused_unless_between_epochs_or_lenient(jobs):
    errors, lenient, from_end = zip(*jobs["stream_on_other_ranks"], strict=True)
    assert all(error.startswith("StateMismatch") for error in errors)
    before = flat(flat(whole.batches[:2]) for whole, _ in jobs["stream_from_any_hook"])
    after = flat(flat(run.batches) for run in lenient)
    assert after
    assert len({*after, *before}) > len(before)
    assert {epoch for run in from_end for epoch, _, _ in run.seen} == {1}


def test_a_graph_is_sharded_once_and_ranks_take_equal_steps(jobs):
    order = list(sn.source(range(10)).shuffle())
    bare, sharded, exact, dropped = map(global_batches, zip(*jobs["shards_once"], strict=True))
    steps = [sorted((order * 2)[start : start + 3]) for start in range(0, 10, 3)]
    assert bare == sharded == steps
    assert exact == dropped == steps[:3]


def test_each_sample_is_evaluated_once(jobs):
    during_fit, metrics, predictions = zip(*jobs["evaluates_once"], strict=True)
    for name in during_fit[0]:
        samples = flat(flat(rank[name].evaluated) for rank in during_fit)
        assert sorted(samples) == sorted([*range(7)] * 2), name
    kept = list(filter(is_kept, range(20)))
    means = [value for each in metrics[0] for value in each.values()]
    assert means == pytest.approx([3, sum(kept) / len(kept)])
    assert sorted(flat(flat(predictions))) == kept
    assert len(set(map(len, predictions))) > 1


@pytest.mark.parametrize(
    ("name", "samples"),
    [
        ("synced", list(filter(is_kept, range(20)))),
        ("unbatched", list(range(7))),
        ("own", [0, 1, 2, 100, 101, 102, 200, 201, 202]),
    ],
)
def test_evaluation_scores_what_one_device_would(jobs, name, samples):
    evaluated, warnings = zip(*(rank[name] for rank in jobs["evaluation_graphs"]), strict=True)
    assert (sorted(flat(flat(evaluated))), warnings) == (samples, (0, 0))


@pytest.mark.parametrize("name", ["dropping", "grouping"])
def test_drop_last_in_evaluation_warns(jobs, name):
    assert [rank[name][1] for rank in jobs["evaluation_graphs"]] == [1, 1]


def test_ranks_with_their_own_data_take_the_shortest_ones_steps(jobs):
    for rank, (whole, resumed, synced) in enumerate(jobs["own_data"]):
        expected = [(epoch, n, [100 * rank + n]) for epoch in range(2) for n in range(3)]
        assert whole.seen == synced.seen == expected
        assert (resumed.seen, resumed.weights) == (expected[2:], whole.weights)


def test_other_seeds_are_an_error_on_all_ranks(jobs):
    for error in flat(jobs["other_seeds"]):
        assert "rank 0 has shuffle(seed=0" in error and "rank 1 has shuffle(seed=1" in error


def test_a_checkpoint_on_an_exception_needs_no_other_rank(jobs):
    for exact, error, lenient, warnings in jobs["on_exception"]:
        for whole, resumed in exact:
            assert resumed.seen
            assert (resumed.seen, resumed.weights) == (whole.seen[2:], whole.weights)
        assert error.startswith("StateMismatch") and "strict=False" in error
        assert lenient.seen == exact[1][0].seen
        assert sum("repeats 2 batches" in each for each in warnings) == 1


def test_a_rank_with_nothing_to_evaluate_is_an_error_on_all_but_may_predict(jobs):
    for results in zip(*jobs["too_few_samples"], strict=True):
        assert all("too few samples to give each of 3 ranks" in error for error, _ in results)
        assert [predictions or [] for _, predictions in results] == [[[0]], [[1]], []]


def test_tensor_parallel_peers_read_the_same_data(jobs):
    runs, errors = zip(*jobs["model_parallel"], strict=True)
    assert runs[0].seen == runs[1].seen != runs[2].seen == runs[3].seen
    order = flat(batch["id"].tolist() for batch in streamed(23, 3))
    samples = flat(runs[0].batches + runs[2].batches)
    assert len(set(samples)) == len(samples)
    assert set(samples) <= set(order)
    assert sorted(flat(runs[0].evaluated + runs[2].evaluated)) == list(range(5))
    assert all("tail='mask'" in error for error in errors)


def test_the_example_ends_with_the_same_weights_after_a_kill(jobs):
    assert not list(jobs.folder.glob("example-2.rank*"))
    (whole, accuracy), (resumed, same_accuracy) = jobs["shown"][0], jobs["example-3"][0]
    assert resumed == pytest.approx(whole, abs=1e-3)
    assert accuracy == pytest.approx(same_accuracy)


def test_pytorch_lightning_works_too(jobs):
    node = streamed()
    assert jobs["older_package"][0] == [b["id"].tolist() for _ in range(2) for b in node][:7]


def test_the_data_loader_under_a_plain_trainer_is_torchs(jobs):
    for (stock, stock_draws), (ours, draws), whole, _ in jobs["plain_trainer"]:
        assert ours.seen == whole.seen == stock.seen
        assert ours.weights == stock.weights
        assert draws == [(sn.DataLoader, values) for _, values in stock_draws]


def test_the_data_loader_resumes_under_a_plain_trainer(jobs):
    for _, _, whole, resumed in jobs["plain_trainer"]:
        assert_exact(whole, resumed)


def test_the_data_loader_resumes_under_fabric(jobs):
    for stock, whole, resumed in jobs["plain_fabric"]:
        assert whole == stock
        assert resumed == [whole[count + 1 :] for count in range(9)]
