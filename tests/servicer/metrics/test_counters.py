from servicer.metrics.counters import FORGET_AFTER_S, MAX_TALLIES, Tallies


def test_a_stream_of_new_nodes_shares_one_label_and_loses_no_count():
    tallies = Tallies()
    for number in range(10 * MAX_TALLIES):
        tallies.at("tiny", f"node-{number}").generated_tokens += 1
    assert len(tallies.by_place) == MAX_TALLIES + 1
    assert tallies.by_place["tiny", "other"].generated_tokens == 9 * MAX_TALLIES


def test_a_node_is_forgotten_only_after_a_long_absence():
    now = 0.0
    tallies = Tallies(lambda: now)
    stays, naps, leaves = [("tiny", node) for node in ("stays", "naps", "leaves")]
    tallies.follow({stays, naps, leaves})
    tallies.at(*naps).generated_tokens = 5
    for present in [{stays}, {stays, naps}, {stays}]:
        assert set(tallies.by_place) == {stays, naps, leaves}
        tallies.follow(present)
        now += 0.6 * FORGET_AFTER_S
    assert set(tallies.by_place) == {stays, naps}
    assert tallies.at(*naps).generated_tokens == 5
