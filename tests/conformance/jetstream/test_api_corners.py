"""The API's envelopes: response types, request bodies, paging and counters."""

from jetstream_helpers import Consumer, Stream, backlog, error, ok, pick, stream
from wire import eventually


def test_each_response_names_its_type_in_success_and_in_failure(js):
    client = js.client()
    steps = [
        ("STREAM.UPDATE.S", {"name": "S"}, "stream_update"),
        ("STREAM.INFO.S", None, "stream_info"),
        ("STREAM.MSG.GET.S", {"seq": 1}, "stream_msg_get"),
        ("STREAM.MSG.DELETE.S", {"seq": 1}, "stream_msg_delete"),
        ("STREAM.PURGE.S", None, "stream_purge"),
        ("CONSUMER.CREATE.S.C", {"stream_name": "S", "config": {}}, "consumer_create"),
        ("CONSUMER.INFO.S.C", None, "consumer_info"),
        ("CONSUMER.NAMES.S", None, "consumer_names"),
        ("CONSUMER.LIST.S", None, "consumer_list"),
        ("CONSUMER.DELETE.S.C", None, "consumer_delete"),
        ("STREAM.DELETE.S", None, "stream_delete"),
    ]

    def call(endpoint, body, kind):
        response = client.api(endpoint, body)
        assert response["type"] == f"io.nats.jetstream.api.v1.{kind}_response"
        return response

    for step in steps:
        assert error(call(*step)) == (404, 10059), step
    assert call("STREAM.CREATE.S", {"name": "S"}, "stream_create")["did_create"] is True
    Stream(client).fill("S")
    for step in [("STREAM.NAMES", None, "stream_names"), ("STREAM.LIST", None, "stream_list"), *steps]:
        ok(call(*step))


def test_the_descriptions_that_clients_match_on(js):
    s = stream(js, max_msgs=1, discard="new")
    s.fill("s.a")
    for response, description in [
        (Stream(s.client, "T").api("INFO"), "stream not found"),
        (Consumer(s.client).api("INFO"), "consumer not found"),
        (s.api("MSG.GET", {"seq": 9}), "no message found"),
        (s.create(), "stream name already in use with a different configuration"),
        (s.publish("s.a"), "maximum messages exceeded"),
    ]:
        assert response["error"]["description"] == description


def test_a_request_without_a_reply_subject_is_carried_out(js):
    s, consumer = backlog(js, 2)
    s.client.pub("$JS.API.STREAM.PURGE.S")
    s.client.pub("$JS.API.CONSUMER.DELETE.S.C")
    eventually(lambda: s.state("messages", "consumer_count") == (0, 0))
    assert error(consumer.api("INFO")) == (404, 10014)


def test_requests_that_take_no_body_accept_an_empty_object_and_refuse_more(js):
    s, consumer = backlog(js, 1)
    for handle, verb in [(consumer, "INFO"), (consumer, "DELETE"), (s, "DELETE")]:
        assert error(handle.api(verb, {"force": True})) == (400, 10038)
        ok(handle.api(verb, {}))


def test_a_misspelt_purge_or_an_empty_delete_removes_nothing(js):
    s, _ = backlog(js, 2)
    assert error(s.purge(subject="s.b")) == error(s.purge(keep=-1)) == (400, 10025)
    assert error(s.api("MSG.DELETE")) == error(s.api("MSG.DELETE", {})) == (400, 10003)
    assert s.stored() == [1, 2]


def test_an_optional_body_may_be_null_and_a_request_may_carry_headers(js):
    s = stream(js)
    for endpoint in ["STREAM.INFO.S", "STREAM.NAMES", "STREAM.LIST", "CONSUMER.LIST.S", "STREAM.PURGE.S"]:
        ok(s.client.request(f"$JS.API.{endpoint}", "null", {"Trace": "1"}).json())


def test_empty_lists_are_arrays_and_an_offset_past_the_end_is_an_empty_page(js):
    client = js.client()
    assert pick(client.api("STREAM.LIST"), "total", "streams") == (0, [])
    s = stream(js)
    assert [client.api(f"CONSUMER.{verb}.S")["consumers"] for verb in ["NAMES", "LIST"]] == [[], []]
    s.consumer()
    for endpoint, field in [("STREAM.LIST", "streams"), ("CONSUMER.LIST.S", "consumers")]:
        assert pick(client.api(endpoint, {"offset": 9}), "total", field) == (1, [])
        assert len(client.api(endpoint, {"offset": -1})[field]) == 1


def test_long_lists_come_in_pages_of_256(js):
    s = stream(js, "000", storage="memory")
    names = [f"{number:03}" for number in range(260)]
    for name in names:
        s.consumer(name)
    for name in names[1:]:
        s.sibling(name, storage="memory")
    for endpoint, field in [("STREAM.LIST", "streams"), ("CONSUMER.LIST.000", "consumers")]:
        pages = [s.client.api(endpoint, {"offset": offset}) for offset in (0, 256)]
        assert [(page["total"], len(page[field])) for page in pages] == [(260, 256), (260, 4)]
        assert [info["config"]["name"] for page in pages for info in page[field]] == names


def test_a_list_of_streams_is_searchable_by_subject_and_carries_their_state(js):
    _, t = stream(js), stream(js, "T")
    t.fill("t.a")
    t.consumer()
    page = t.client.api("STREAM.LIST", {"subject": "t.*"})
    assert (page["total"], [info["state"] for info in page["streams"]]) == (1, [t.state()])


def test_a_streams_subjects_are_paged_in_sorted_order(js):
    s = stream(js)
    s.fill("s.c", "s.a", "s.b", "s.c")
    page = s.info(subjects_filter=">", offset=1)
    assert pick(page, "total", "offset", "limit") == (3, 1, 100_000)
    assert page["state"]["subjects"] == {"s.b": 1, "s.c": 2}
    assert "subjects" not in s.info(subjects_filter="s.none")["state"]


def test_the_account_counts_api_calls_and_their_errors(js):
    s = stream(js)
    s.fill("s.a")
    assert error(Stream(s.client, "T").api("INFO")) == (404, 10059)
    assert pick(s.client.api("INFO")["api"], "total", "errors") == (2, 1)
