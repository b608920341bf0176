"""accelerate and transformers' Trainer on several ranks. The jobs are in `hf_scenarios.py`."""

import pytest
import torch
from hf_runs import Model, assert_exact
from trainer_jobs import flat, global_batches, indexed, is_kept, sample

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize("data", ["indexed", "streamed", "shuffled", "iterable"])
def test_load_state_gives_each_rank_its_place(jobs, data):
    for rank in jobs["loops"]:
        assert_exact(*rank[data])


def test_ranks_share_a_graph_and_step_together(jobs):
    order = flat(batch["id"].tolist() for batch in indexed())
    one, other = (rank["indexed"][0] for rank in jobs["loops"])
    assert flat(one.batches[:3]) == order[::2]
    assert flat(other.batches[:3]) == [*order[1::2], order[0]]
    one, other = (rank["streamed"][0] for rank in jobs["loops"])
    assert (one.steps, one.weights) == (other.steps, other.weights)
    assert not set(flat(one.batches[:4])) & set(flat(other.batches[:4]))


def test_a_data_loader_is_sharded_as_torchs_is(jobs):
    for ours, stock in zip(jobs["loops"], jobs["stock_loops"], strict=True):
        for name, expected in stock.items():
            run = ours[name][0]
            assert (run.batches, run.weights) == (expected.batches, expected.weights), name


def test_a_data_loader_changes_its_ranks_only_between_epochs(jobs):
    errors, runs = zip(*jobs["loader_on_other_ranks"], strict=True)
    assert all("saved by 2 ranks, and there are 3" in error for error in errors)
    assert {len(run.batches) for run in runs} == {2}
    assert set(flat(flat(run.batches) for run in runs)) == set(range(19))


def test_gather_for_metrics_gives_each_sample_once_and_in_order(jobs):
    for results, (kept, kept_names), warnings in jobs["gathers"]:
        for count, loaders in results.items():
            for ids, names in loaders:
                assert ids == list(map(int, names)) == list(range(count))
        assert sorted(kept) == sorted(map(int, kept_names)) == list(filter(is_kept, range(20)))
        assert sum("evaluation=True" in warning for warning in warnings) == 1


def test_sharding_twice_and_splitting_batches_are_refused(jobs):
    for twice, splitting in jobs["refusals"]:
        assert "DistributedSampler" in twice
        assert "split_batches=True" in splitting


@pytest.mark.parametrize("data", ["streamed", "shuffled"])
def test_the_trainer_gives_each_rank_its_place(jobs, data):
    for rank in jobs["trainers"]:
        assert_exact(*rank[data])


def test_predictions_are_in_order_and_the_loss_is_over_samples(jobs):
    loss = Model()(**torch.utils.data.default_collate(list(map(sample, range(11)))))["loss"].item()
    for outputs in jobs["predicts"]:
        assert [ids for ids, _ in outputs] == [list(range(11))] * 3
        assert [each for _, each in outputs[:2]] == pytest.approx([loss] * 2)


def test_synced_masked_unbatched_and_own_graphs_predict_each_sample_once(jobs):
    for got in jobs["predicts_other_graphs"]:
        assert sorted(got["synced"]) == list(filter(is_kept, range(11)))
        assert got["masked"] == got["masked batches"] == got["unbatched"] == list(range(11))
        assert sorted(got["own"]) == [0, 1, 100, 101, 102, 200, 201, 202, 203]


def test_own_data_keeps_in_step_and_other_seeds_are_refused(jobs):
    for rank, (looped, trained, errors) in enumerate(jobs["unlike_ranks"]):
        assert looped == trained == [[100 * rank], [100 * rank + 1]] * 2
        assert all("the ranks shard different inputs" in error for error in errors)


def test_a_trainer_killed_on_2_ranks_ends_on_3_as_if_never_stopped(jobs):
    whole, resumed = jobs["hf-whole-2"], jobs["hf-elastic-3"]
    before = global_batches(jobs["hf-elastic-2"])
    after = global_batches([run.batches for run in resumed])
    assert len(before) == 6
    assert before + after == global_batches([run.batches for run in whole])
    assert resumed[0].weights == pytest.approx(whole[0].weights, abs=1e-6)
