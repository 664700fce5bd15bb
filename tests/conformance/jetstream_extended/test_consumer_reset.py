"""Moving a consumer back to its ack floor, or to a sequence."""

import signal

from jetstream_helpers import backlog, error, from_now, numbering, ok, pick, restart, seqs, stream
from wire import eventually


def test_a_reset_starts_the_deliveries_anew_from_the_floor_or_a_sequence_and_outlasts_a_restart(js):
    s, c = backlog(js, 6)
    first, _, third = c.take(3)
    c.ack(first, third)
    answer = ok(c.api("RESET"))
    assert answer["type"] == "io.nats.jetstream.api.v1.consumer_reset_response"
    assert pick(answer, "reset_seq", "name", "num_ack_pending", "num_pending") == (2, "C", 0, 5)
    assert answer["delivered"] == answer["ack_floor"] == {"consumer_seq": 0, "stream_seq": 1}
    assert [numbering(msg) for msg in c.take(2)] == [(1, 2, 1), (1, 3, 2)]
    assert pick(ok(c.api("RESET", {"seq": 1})), "reset_seq", "num_pending") == (1, 6)
    assert numbering(c.one()) == (1, 1, 1)
    ok(c.api("RESET", {"seq": 6}))
    restart(js, signal.SIGINT, s, c)
    assert numbering(c.one()) == (1, 6, 1)
    assert pick(ok(c.api("RESET", {"seq": 8})), "reset_seq", "num_pending") == (8, 0)
    waiting = c.park(batch=1)
    ok(c.api("RESET", {"seq": 4}))
    assert seqs([c.client.next(waiting)]) == [4]


def test_a_reset_stays_within_the_deliver_policy_and_frees_what_it_skips(js):
    s = stream(js, retention="interest")
    c = s.consumer()
    s.fill("s.a", "s.a", "s.a")
    ok(c.api("RESET", {"seq": 3}))
    eventually(lambda: s.stored() == [3])
    assert error(c.api("RESET", {"seq": -1})) == (400, 10025)
    for name, config, cause in [
        ("SEQ", {"deliver_policy": "by_start_sequence", "opt_start_seq": 4}, "below start seq"),
        ("TIME", {"deliver_policy": "by_start_time", "opt_start_time": from_now(60)}, "below start time"),
        ("NEW", {"deliver_policy": "new"}, "not allowed"),
    ]:
        other = s.consumer(name, **config)
        refusal = other.api("RESET", {"seq": 3})
        assert (error(refusal), refusal["error"]["description"]) == ((400, 10204), f"invalid reset: {cause}")
        assert ok(other.api("RESET"))["reset_seq"] == 4
