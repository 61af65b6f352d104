"""`StepSampler` as a batch sampler of micro-batches, which only earlier programs iterate."""

import random

from common.sampling import StepSampler


def test_any_sampler_deals_each_step_the_same_samples_as_one_process():
    rng = random.Random(0)
    for _ in range(300):
        samples, batch, processes, limit, step = (rng.randint(1, most) for most in (60, 70, 5, 9, 30))
        sampler = StepSampler(samples, batch, processes, limit, seed=1, first_step=step)
        parts, each = list(sampler), processes * sampler.accumulation
        assert len(parts) == len(sampler) and max(map(len, parts)) <= limit
        whole_epoch = list(StepSampler(samples, batch, seed=1, first_step=step - step % sampler.steps_per_epoch))
        assert sorted(key % samples for keys in whole_epoch for key in keys) == list(range(samples))
        assert [sum(parts[n : n + each], []) for n in range(0, len(parts), each)] == whole_epoch[
            step % sampler.steps_per_epoch :
        ]
