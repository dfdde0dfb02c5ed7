from benchmarks.soak import upsets
from benchmarks.soak.run import Gauge, process_gauges, soak
from benchmarks.soak.traffic import Traffic
from tests.support.tiny_models import VOCAB_SIZE


def test_half_a_minute_of_mixed_requests_and_faults_gives_only_exact_answers(fleet):
    traffic = Traffic(fleet, VOCAB_SIZE)
    chats = traffic.chats("tiny", traffic.learn_chats("tiny"))
    counts, problems = soak(
        fleet,
        clients=[chats] * 5
        + [traffic.conversations("tiny", traffic.learn_conversations("tiny", 1))],
        upsets={
            "kill": lambda: upsets.kill_process(fleet, "left", "worker-tiny"),
            "freeze": lambda: upsets.freeze_node(fleet, "right"),
        },
        settle=lambda: fleet.wait_for("tiny", {"left", "right"}),
        gauges=process_gauges("ingress", fleet.process("head", "ingress")),
        seconds=30,
        calm_s=2,
    )
    assert not problems
    assert counts.keys() >= {
        "exact chats with tiny",
        "exact long turns with tiny",
        "abandoned",
        "refused",
        "kill",
    }


def test_a_gauge_fails_on_growth_or_on_one_sample_above_its_bound():
    def holds(samples, **rule):
        return Gauge(float, samples=samples, **rule).holds

    assert holds([1, 10, 99, 11], factor=1.1) and not holds([1, 10, 10, 12], factor=1.1)
    assert holds([1, 2, 3, 6], bound=6) and not holds([7, 2, 2, 2], bound=6)
