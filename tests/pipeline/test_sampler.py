import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import UserError
from pipeline.sampler import EvalBatchSampler, TrainBatchSampler, compute_permutation, get_swap_indices

deterministic_settings = settings(derandomize=True, deadline=None, max_examples=200)


def test_permutation_is_pinned_and_distinguishes_seed_from_epoch():
    assert compute_permutation(10, 0, 0).tolist() == [3, 2, 1, 8, 6, 0, 7, 4, 5, 9]
    assert compute_permutation(50, 1, 0).tolist() != compute_permutation(50, 0, 1).tolist()


@deterministic_settings
@given(st.integers(1, 16), st.integers(1, 4), st.integers(1, 4), st.integers(0, 500), st.integers(0, 10**6), st.data())
def test_donor_pairs_are_independent_of_world_size_and_accumulation(
    world_size, accumulate, pair_count, extra_count, step, data
):
    batch_size, seed = 2 * pair_count * world_size * accumulate, data.draw(st.integers(0, 2**32 - 1))

    def get_donor_pairs(world_size, accumulate):
        samplers = [
            TrainBatchSampler(batch_size + extra_count, batch_size, seed, rank, world_size, accumulate, paired=True)
            for rank in range(world_size)
        ]
        microbatches = [
            sampler.get_positions(step * accumulate + microbatch_index)
            for microbatch_index in range(accumulate)
            for sampler in samplers
        ]
        return [
            pair
            for microbatch in microbatches
            for pair in zip(microbatch, microbatch[get_swap_indices(len(microbatch))], strict=True)
        ]

    assert get_donor_pairs(world_size, accumulate) == get_donor_pairs(1, 1)
    assert len(get_donor_pairs(1, 1)) == batch_size and all(index != donor for index, donor in get_donor_pairs(1, 1))


@deterministic_settings
@given(st.integers(1, 8), st.integers(1, 9), st.integers(0, 300), st.integers(0, 1000))
def test_epoch_has_no_duplicates_and_drops_only_the_remainder(world_size, local_batch_size, extra_count, epoch):
    batch_size, count = world_size * local_batch_size, world_size * local_batch_size + extra_count
    samplers = [TrainBatchSampler(count, batch_size, 0, rank, world_size) for rank in range(world_size)]
    positions = [
        index
        for sampler in samplers
        for batch_index in range(len(sampler))
        for index in sampler.get_positions(epoch * len(sampler) + batch_index)
    ]
    assert len(set(positions)) == len(positions) == count - count % batch_size and set(positions) <= set(range(count))


def test_each_epoch_drops_a_different_remainder():
    sampler = TrainBatchSampler(103, 10)
    first, second = (
        {int(index) for batch_index in range(start, start + 10) for index in sampler.get_positions(batch_index)}
        for start in (0, 10)
    )
    assert first != second


def test_indivisible_batch_size_error_names_the_argument():
    with pytest.raises(UserError, match="`batch_size` a multiple of 6"):
        TrainBatchSampler(1000, 256, world_size=3, paired=True)


@deterministic_settings
@given(st.integers(1, 400), st.integers(1, 64), st.integers(1, 64))
def test_evaluation_is_sequential_with_equal_batch_counts(count, batch_size, world_size):
    samplers = [EvalBatchSampler(count, batch_size, rank, world_size) for rank in range(world_size)]
    assert len({len(sampler) for sampler in samplers}) == 1
    batches = [sampler.get_positions(batch_index) for batch_index in range(len(samplers[0])) for sampler in samplers]
    assert np.concatenate(batches).tolist() == list(range(count))
    assert max(map(len, batches)) <= samplers[0].microbatch_size
    assert sum(len(batch) == 0 for batch in batches) == max(len(batches) - count, 0)
