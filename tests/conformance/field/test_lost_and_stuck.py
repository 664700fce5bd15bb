"""Faults seen in the field: a running broker drops a message it owes, or keeps one nobody is owed."""

from jetstream_helpers import both_storages, ok, seqs, stream
from wire import eventually


def test_only_a_header_named_exactly_nats_msg_id_marks_a_duplicate(js):
    """Guards against finding a header by substring, which discards distinct messages as duplicates."""
    s = stream(js)
    ok(s.publish_id("s.a", "7"))
    lookalikes = [{"Upstream-Nats-Msg-Id": "7"}, {"Nats-Msg-Id-Was": "7"}, {"Note": "Nats-Msg-Id: 7"}]
    for seq, headers in enumerate(lookalikes, 2):
        assert s.publish("s.a", "x", headers) == {"stream": "S", "seq": seq}
    for headers in lookalikes:
        assert s.publish("s.a", "x", headers | {"Nats-Msg-Id": "7"}) == {"stream": "S", "seq": 1, "duplicate": True}


@both_storages
def test_an_interest_stream_holds_only_what_the_current_filters_match(js, storage):
    """Guards against messages staying for ever once no consumer's filter can reach them."""
    s = stream(js, storage=storage, retention="interest")
    consumer = s.consumer(filter_subjects=["s.a", "s.b", "s.c"])
    s.fill("s.a", "s.b", "s.c", "s.nobody", "s.a", "s.b", "s.c")
    assert s.stored() == [1, 2, 3, 5, 6, 7]
    ok(consumer.update(filter_subjects=["s.a", "s.c"]))
    eventually(lambda: s.stored() == [1, 3, 5, 7])
    ok(s.publish("s.b"))
    delivered = consumer.available()
    assert seqs(delivered) == [1, 3, 5, 7]
    consumer.ack(*delivered)
    eventually(lambda: s.state("messages", "bytes") == (0, 0))
