from servicer.metrics.counters import FORGET_AFTER_S, MAX_LABEL_PAIRS, CounterTable


def test_a_stream_of_new_nodes_shares_one_label_and_loses_no_count():
    counter_table = CounterTable()
    for number in range(10 * MAX_LABEL_PAIRS):
        counter_table.at("tiny", f"node-{number}").generated_tokens += 1
    assert len(counter_table.by_labels) == MAX_LABEL_PAIRS + 1
    assert counter_table.by_labels["tiny", "other"].generated_tokens == 9 * MAX_LABEL_PAIRS


def test_a_node_is_forgotten_only_after_a_long_absence():
    now = 0.0
    counter_table = CounterTable(lambda: now)
    stays, naps, leaves = [("tiny", node) for node in ("stays", "naps", "leaves")]
    counter_table.follow({stays, naps, leaves})
    counter_table.at(*naps).generated_tokens = 5
    for present in [{stays}, {stays, naps}, {stays}]:
        assert set(counter_table.by_labels) == {stays, naps, leaves}
        counter_table.follow(present)
        now += 0.6 * FORGET_AFTER_S
    assert set(counter_table.by_labels) == {stays, naps}
    assert counter_table.at(*naps).generated_tokens == 5
