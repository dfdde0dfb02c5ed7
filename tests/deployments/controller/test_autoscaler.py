from deployments.controller.autoscaler import Scaling, autoscale
from servicer.config import ModelConfig

CONFIG = ModelConfig(model="auto", scale_up_delay_s=5, scale_down_delay_s=60)


def test_the_first_replica_is_wanted_at_once_and_other_changes_after_their_delays():
    scaling = Scaling()

    def at(now, replicas, sequences):
        nonlocal scaling
        scaling = autoscale(scaling, CONFIG, sequences=sequences, replicas=replicas, now=now)
        return scaling.wanted, scaling.kept, scaling.busy_since

    assert [at(0, 0, 9), at(4, 1, 9), at(5, 1, 9)] == [(1, 1, 0), (1, 1, 0), (3, 3, 0)]
    assert [at(11, 3, 9), at(13, 3, 0)] == [(3, 3, 0), (0, 3, None)]
    assert [at(72, 3, 0), at(73, 3, 0)] == [(0, 3, None), (0, 0, None)]
