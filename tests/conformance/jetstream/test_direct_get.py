"""Getting one stored message: through DIRECT.GET, and the rarer forms of STREAM.MSG.GET."""

from jetstream_helpers import Stream, attempt, both_storages, from_now, ok, payload, stream

NOT_FOUND = (404, "Message Not Found")


def filled(js, **config):
    s = stream(js, allow_direct=True, **config)
    s.fill("s.a", "s.b", "s.a", "s.c.x", "s.b")
    return s


def test_direct_get_has_responders_only_while_the_stream_allows_it(js):
    s = stream(js)
    s.fill("s.a")
    for allowed, status in [(False, (503, "")), (True, None), (False, (503, ""))]:
        ok(s.update(allow_direct=allowed))
        assert s.direct(seq=1).status == s.client.request("$JS.API.DIRECT.GET.S.s.a").status == status
    assert Stream(s.client, "MISSING").direct(seq=1).status == (503, "")


@both_storages
def test_the_answer_arrives_on_the_inbox_with_four_headers_after_the_messages_own(js, storage):
    s = stream(js, storage=storage, allow_direct=True)
    ok(s.publish("s.a", b"\x00\r\n", {"K": "v"}))
    ok(s.publish("s.b", ""))
    for seq, subject, own, body in [(1, "s.a", {"K": "v"}, b"\x00\r\n"), (2, "s.b", {}, b"")]:
        msg = s.direct(seq=seq)
        assert (msg.subject.startswith("_INBOX."), msg.status, msg.reply, msg.data) == (True, None, None, body)
        added = {"Stream": "S", "Subject": subject, "Sequence": str(seq), "Time-Stamp": s.get(seq)["time"]}
        assert msg.headers == own | {f"Nats-{name}": value for name, value in added.items()}


@both_storages
def test_the_last_on_a_subject_is_named_in_the_body_or_the_subject_and_follows_deletes(js, storage):
    s, lenient = filled(js, storage=storage), js.client(pedantic=False)
    ok(s.remove(5))
    for subject, body in [("s.a", b"3"), ("s.b", b"2"), ("s.*", b"3"), ("s.>", b"4")]:
        assert s.direct(last_by_subj=subject).data == lenient.request(f"$JS.API.DIRECT.GET.S.{subject}").data == body
    assert s.direct(last_by_subj="s.c").status == s.direct(seq=5).status == s.direct(seq=6).status == NOT_FOUND


@both_storages
def test_the_next_on_a_subject_is_found_from_a_sequence_or_a_time(js, storage):
    s = filled(js, storage=storage)
    at = s.get(2)["time"]
    for request, seq in [
        ({"next_by_subj": "s.b"}, 2),
        ({"next_by_subj": "s.a", "seq": 2}, 3),
        ({"start_time": at}, 2),
        ({"start_time": at, "next_by_subj": "s.c.*"}, 4),
        ({"start_time": "2001-01-01T00:00:00Z"}, 1),
    ]:
        assert int(s.direct(**request).data) == s.get(**request)["seq"] == seq, request
    assert s.direct(start_time=from_now(3600)).status == s.direct(seq=4, next_by_subj="s.a").status == NOT_FOUND


def test_no_hdr_leaves_out_every_header(js):
    s = stream(js, allow_direct=True)
    ok(s.publish("s.a", "body", {"K": "v"}))
    for msg in [s.direct(seq=1, no_hdr=True), s.client.request("$JS.API.DIRECT.GET.S.s.a", '{"no_hdr":true}')]:
        assert (msg.raw_headers, msg.data) == (b"", b"body")
    assert "hdrs" not in s.get(1, no_hdr=True)


def test_a_faulty_direct_request_gets_408(js):
    s = filled(js)
    for target, body, description in [
        ("S", "", "Empty Request"),
        ("S", "{}", "Empty Request"),
        ("S", "{nonsense", "Malformed Request"),
        ("S", '{"seq":1,"last_by_subj":"s.a"}', "Bad Request"),
        ("S", '{"last_by_subj":"s.a","next_by_subj":"s.a"}', "Bad Request"),
        ("S", '{"seq":1,"start_time":"2001-01-01T00:00:00Z"}', "Bad Request"),
        ("S.s.a", '{"seq":1}', "Bad Request"),
    ]:
        assert s.client.request(f"$JS.API.DIRECT.GET.{target}", body).status == (408, description), body


def test_reading_a_work_queue_directly_consumes_nothing(js):
    s = filled(js, retention="workqueue")
    consumer = s.consumer()
    assert s.direct(seq=1).data == payload(s.get(1)) == b"1"
    assert (consumer.info("num_pending"), attempt(consumer.one())) == (5, (1, 1))
