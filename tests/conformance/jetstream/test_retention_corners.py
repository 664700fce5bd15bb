"""Interest and work-queue retention with late, exhausted and changing consumers."""

import pytest

from jetstream_helpers import MS, attempt, both_storages, error, listen, ok, seqs, stream
from wire import eventually

both_retentions = pytest.mark.parametrize("retention", ["interest", "workqueue"])


@both_retentions
def test_an_exhausted_message_stays_stored_until_a_late_ack(js, retention):
    s, advisories = stream(js, retention=retention), listen(js, "$JS.EVENT.ADVISORY.CONSUMER.MAX_DELIVERIES.>")
    consumer, sid = s.push(max_deliver=2)
    s.fill("s.a")
    for _ in range(2):
        consumer.ack(exhausted := s.client.next(sid), body="-NAK")
    assert advisories.next().json()["deliveries"] == 2
    s.fill("s.a")
    consumer.ack(s.client.next(sid))
    assert (s.stored(), consumer.info("num_ack_pending")) == ([1], 0)
    consumer.ack(exhausted)
    assert s.stored() == []


def test_another_consumers_ack_does_not_remove_a_message_that_one_gave_up_on(js):
    s = stream(js, retention="interest")
    failing, working = s.consumer("FAILING", max_deliver=1, ack_wait=50 * MS), s.consumer("WORKING")
    s.fill("s.a")
    failing.one()
    eventually(lambda: failing.info("num_ack_pending") == 0)
    working.ack(working.one())
    assert s.stored() == [1]
    ok(failing.api("DELETE"))
    eventually(lambda: s.stored() == [])


@both_retentions
def test_a_confirmed_ack_or_term_has_already_removed_the_message(js, retention):
    s = stream(js, retention=retention)
    consumer = s.consumer()
    s.fill(*["s.a"] * 3)
    first, second, third = consumer.take(3)
    consumer.ack(second)
    assert s.state("messages", "first_seq", "num_deleted") == (2, 1, 1)
    consumer.ack(first, body="+TERM")
    consumer.ack(third, body="+WPI")
    assert s.state("messages", "first_seq", "num_deleted") == (1, 3, None)


def test_a_late_consumer_takes_an_interest_in_what_is_still_stored(js):
    s = stream(js, retention="interest")
    early = s.consumer("EARLY")
    s.fill("s.a", "s.a")
    early.ack(early.one())
    late = s.consumer("LATE")
    early.ack(early.one())
    assert (s.stored(), late.info("num_pending")) == ([2], 1)
    late.ack(late.one())
    assert s.stored() == []


def test_a_consumer_has_no_interest_in_messages_before_its_start(js):
    s = stream(js, retention="interest")
    early = s.consumer("EARLY")
    s.fill("s.a", "s.a")
    s.consumer("NEW", deliver_policy="new")
    s.consumer("SECOND", deliver_policy="by_start_sequence", opt_start_seq=2)
    s.fill("s.a")
    early.ack(*early.take(3))
    assert s.stored() == [2, 3]


def test_with_ack_none_interest_lasts_until_delivery(js):
    s = stream(js, retention="interest")
    consumer = s.consumer(ack_policy="none")
    s.fill(*["s.a"] * 3)
    assert s.stored() == [1, 2, 3]
    consumer.take(2)
    eventually(lambda: s.stored() == [3])


def test_with_ack_all_one_ack_releases_every_earlier_match_that_no_one_else_wants(js):
    s = stream(js, retention="interest")
    consumer = s.consumer(ack_policy="all")
    s.consumer("B", filter_subject="s.b")
    s.fill("s.a", "s.b", "s.a", "s.a", "s.a")
    consumer.ack(consumer.take(5)[3])
    eventually(lambda: s.stored() == [2, 5])


def test_an_ack_above_the_floor_counts_when_the_other_consumer_goes(js):
    s = stream(js, retention="interest")
    staying, leaving = s.consumer("STAYING"), s.consumer("LEAVING")
    s.fill(*["s.a"] * 4)
    staying.ack(staying.take(3)[1])
    assert s.stored() == [1, 2, 3, 4]
    ok(leaving.api("DELETE"))
    eventually(lambda: s.stored() == [1, 3, 4])


def test_an_unbound_push_consumer_holds_messages_until_it_expires(js):
    s = stream(js, retention="interest")
    consumer = s.consumer(deliver_subject="out")
    s.fill("s.a", "s.b")
    assert s.stored() == [1, 2]
    ok(consumer.update(inactive_threshold=200 * MS))
    eventually(lambda: s.span() == (0, 3, 2))


def test_a_message_that_nobody_wants_uses_up_its_id_but_evicts_nothing(js):
    s = stream(js, retention="interest", max_msgs=1)
    s.consumer(filter_subject="s.a")
    s.fill("s.a")
    assert s.publish_id("s.b", "one") == {"stream": "S", "seq": 2}
    assert s.publish_id("s.b", "one") == {"stream": "S", "seq": 2, "duplicate": True}
    assert s.span() == (1, 1, 2)


@both_storages
def test_switching_to_interest_drops_what_every_consumer_has_acknowledged(js, storage):
    s = stream(js, storage=storage)
    s.fill(*["s.a"] * 4)
    fast, slow = s.consumer("FAST"), s.consumer("SLOW")
    fast.ack(*fast.take(4))
    slow.ack(*slow.take(2))
    ok(s.update(retention="interest"))
    eventually(lambda: s.stored() == [3, 4])
    slow.ack(slow.one())
    assert s.stored() == [4]


def test_switching_to_interest_without_consumers_empties_the_stream_and_switching_back_keeps_all(js):
    s = stream(js)
    s.fill("s.a", "s.a")
    ok(s.update(retention="interest"))
    eventually(lambda: s.span() == (0, 3, 2))
    ok(s.update(retention="limits"))
    s.fill("s.a")
    consumer = s.consumer()
    consumer.ack(consumer.one())
    assert s.stored() == [3]


@both_retentions
def test_an_ack_makes_room_in_a_full_stream_that_discards_new(js, retention):
    s = stream(js, retention=retention, max_msgs=2, discard="new")
    consumer = s.consumer()
    s.fill("s.a", "s.a")
    assert error(s.publish("s.a")) == (503, 10077)
    consumer.ack(consumer.take(2)[1])
    assert s.publish("s.a")["seq"] == 3


def test_a_work_queue_keeps_what_no_filter_matches_for_a_later_consumer(js):
    s = stream(js, retention="workqueue")
    first = s.consumer("A", filter_subject="s.a")
    s.fill("s.b", "s.a", "s.b", "s.a")
    first.ack(*first.take(2))
    assert s.stored() == [1, 3]
    second = s.consumer("B", filter_subject="s.b")
    assert second.info("num_pending") == 2
    assert [attempt(msg) for msg in second.take(2)] == [(1, 1), (1, 3)]


def test_a_work_queue_consumer_does_not_overlap_itself_and_frees_the_filters_it_drops(js):
    s = stream(js, retention="workqueue")
    consumer = s.consumer()
    ok(s.try_consumer())
    ok(consumer.update(filter_subjects=["s.a", "s.b"]))
    s.fill("s.a", "s.b")
    ok(consumer.update(filter_subjects=["s.a"]))
    assert seqs([s.consumer("B", filter_subject="s.b").one()]) == [2]
    assert error(s.update(retention="limits")) == (500, 10052)
