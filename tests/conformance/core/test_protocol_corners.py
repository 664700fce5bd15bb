"""Input that client libraries seldom send, and that still has a defined outcome."""


def test_a_second_connect_drops_the_connections_subscriptions(server):
    client, publisher = server.client(), server.client()
    client.sub("old", sid="1")
    client.connect()
    client.sub("new", sid="1")
    publisher.pub("old")
    publisher.pub("new")
    publisher.flush()
    assert [msg.subject for msg in client.take()] == ["new"]


def test_a_second_connect_changes_only_the_options_that_it_names(server):
    client = server.client(echo=False)
    client.send('CONNECT {"verbose":true}\r\nSUB a 1\r\nHPUB a 12 12\r\nNATS/1.0\r\n\r\n\r\nPING\r\n')
    assert [client.op() for _ in range(4)] == [b"+OK"] * 3 + [b"PONG"]


def test_a_first_connect_keeps_earlier_subscriptions(server):
    client = server.client(handshake=False)
    client.send("SUB a 1\r\n")
    assert client.control() == b"+OK"
    client.connect()
    client.pub("a", "x")
    assert [msg.data for msg in client.take()] == [b"x"]


def test_connect_field_names_ignore_case_and_the_last_repeat_wins(server):
    for body in ['{"VERBOSE":false}', '{"Verbose":false}', '{"verbose":true,"verbose":false}']:
        client = server.client(handshake=False)
        client.send(f"CONNECT {body}\r\nPING\r\n")
        assert client.control() == b"PONG", body


def test_a_null_connect_or_field_leaves_the_default(server):
    for body in ["null", '{"verbose":null}']:
        client = server.client(handshake=False)
        client.send(f"CONNECT {body}\r\n")
        assert client.control() == b"+OK", body


def test_connect_needs_no_space_before_its_json(server):
    client = server.client(handshake=False)
    client.send('CONNECT{"verbose":false}\r\nPING\r\n')
    assert client.control() == b"PONG"


def test_a_connect_that_is_not_one_object_of_the_right_types_closes_the_connection(server):
    for body in ["", "[]", "7", "{} {}", '{"name":7}', '{"protocol":"1"}', '{"protocol":1.5}']:
        client = server.client(handshake=False)
        client.send(f"CONNECT {body}\r\n")
        assert client.last_words() == [], body


def test_a_negative_protocol_level_is_refused(server):
    client = server.client(handshake=False)
    client.connect(protocol=-1)
    assert client.last_words() == [b"-ERR 'invalid client protocol'"]


def test_a_client_may_not_choose_its_account(server):
    for options in [{"account": "A"}, {"account": "$G"}, {"new_account": True}]:
        client = server.client(handshake=False)
        client.connect(**options)
        assert client.last_words() == [b"-ERR 'Authorization Violation'"], options
    server.client(account="", new_account=False)


def test_info_ok_and_pong_from_a_client_are_ignored(server):
    client = server.client(handshake=False)
    client.send('INFO {"server_id":"x"}\r\n+OK\r\n+ok then\r\nPONG\r\nPING\r\n')
    assert client.control() == b"PONG"


def test_info_from_a_client_must_be_json(server):
    client = server.client()
    client.send("INFO nonsense\r\n")
    assert client.last_words() == []


def test_an_error_from_a_client_closes_its_connection(server):
    client = server.client()
    client.send("-ERR 'I give up'\r\n")
    assert client.last_words() == []


def test_whatever_follows_ping_on_its_line_is_ignored(server):
    client = server.client()
    client.send("PING me\r\nPINGPONG\r\n")
    assert [client.control(), client.control()] == [b"PONG", b"PONG"]


def test_an_operation_without_its_arguments_is_unknown(server):
    for line in ["PUB", "HPUB", "SUB", "UNSUB", "-ERR"]:
        client = server.client()
        client.send(line + "\r\n")
        assert client.last_words() == [b"-ERR 'Unknown Protocol Operation'"], line


def test_reserved_subjects_are_refused_and_the_connection_lives(server):
    client = server.client()
    client.sub(">")
    for subject in ["$NRG.V.x", "_GR_.x", "$GR.x"]:
        client.pub(subject)
        assert client.control() == f"-ERR 'Permissions Violation for Publish to \"{subject}\"'".encode()
    assert client.take() == []


def test_reserved_replies_are_refused_and_the_connection_lives(server):
    client = server.client()
    client.sub(">")
    for reply in ["_R_.x", "_GR_.x", "$GR.x", "$JS.ACK.x"]:
        client.pub("a", reply=reply)
        assert client.control() == f"-ERR 'Permissions Violation for Publish with Reply of \"{reply}\"'".encode()
    assert client.take() == []


def test_lookalikes_of_reserved_names_are_ordinary(server):
    client = server.client()
    client.sub(">")
    pairs = [("$NRG", "_R_"), ("$NRGY.x", "$JS.ACK"), ("_R_.x", "$NRG.x"), ("_GR_", "$GR"), ("$JS.ACK.x", "_r_.x")]
    for subject, reply in pairs:
        client.pub(subject, reply=reply)
    assert [(msg.subject, msg.reply) for msg in client.take()] == pairs


def test_the_system_queue_name_is_refused_and_the_connection_lives(server):
    client = server.client()
    client.send("SUB a _sys_ 1\r\n")
    assert client.control() == b'-ERR \'Permissions Violation for Subscription to "a" using queue "_sys_"\''
    client.pub("a")
    assert client.take() == []


def test_a_refused_operation_gets_no_ok(server):
    client = server.client(handshake=False)
    client.send("SUB a..b 1\r\nSUB a _sys_ 2\r\nPUB $NRG.x 0\r\n\r\nPUB a _R_.x 0\r\n\r\nPING\r\n")
    assert [client.control()[:4] for _ in range(5)] == [b"-ERR"] * 4 + [b"PONG"]


def test_a_maximum_that_is_not_a_small_number_unsubscribes_at_once(server):
    client = server.client()
    for maximum in ["-1", "+5", "x", "2.5", "9" * 25]:
        client.send(f"SUB a 1\r\nUNSUB 1 {maximum}\r\nPUB a 0\r\n\r\n")
        assert client.take() == [], maximum


def test_a_later_maximum_replaces_an_earlier_one(server):
    client, publisher = server.client(), server.client()
    for first, second in [(2, 5), (5, 2)]:
        client.send(f"SUB a 1\r\nUNSUB 1 {first}\r\nUNSUB 1 {second}\r\n")
        client.flush()
        publisher.send("PUB a 0\r\n\r\n" * 8)
        publisher.flush()
        assert len(client.take()) == second


def test_sizes_may_have_leading_zeros(server):
    client = server.client()
    client.sub("a")
    client.send("PUB a 002\r\nhi\r\n")
    assert client.next().data == b"hi"


def test_hpub_with_a_header_size_of_zero_is_a_plain_message(server):
    publisher = server.client()
    subscribers = [server.client(), server.client(headers=False, no_responders=False)]
    for client in subscribers:
        client.sub("a", sid="1")
    publisher.send("HPUB a 0 2\r\nhi\r\n")
    for client in subscribers:
        msg = client.next()
        assert (msg.reply, msg.raw_headers, msg.data) == (None, b"", b"hi")


def test_a_header_block_is_relayed_without_being_read(server):
    publisher, subscriber = server.client(), server.client()
    subscriber.sub("a")
    publisher.send("HPUB a 4 6\r\njunkhi\r\n")
    msg = subscriber.next()
    assert (msg.raw_headers, msg.data) == (b"junk", b"hi")


def test_subjects_and_sids_need_not_be_utf8(server):
    client = server.client(protocol=0)
    client.send(b"SUB \xff.* \xfe\r\nPUB \xff.\x80 \xfd 2\r\nhi\r\n")
    assert [client.line(), client.line()] == [b"MSG \xff.\x80 \xfe \xfd 2", b"hi"]


def test_a_burst_on_one_subject_is_checked_and_answered_message_by_message(server):
    client = server.client(handshake=False)
    client.connect(pedantic=True, protocol=0)
    client.send("PUB orders.*.new 0\r\n\r\n" * 3 + "PUB $NRG.x 0\r\n\r\n" * 2 + "PING\r\n")
    assert [client.line() for _ in range(6)] == (
        [b"-ERR 'Invalid Publish Subject'"] * 3
        + [b"-ERR 'Permissions Violation for Publish to \"$NRG.x\"'"] * 2
        + [b"PONG"]
    )


def test_a_burst_of_mixed_sizes_keeps_its_order_for_one_subscription_or_two(server, crowd):
    publisher, (single, double) = server.client(), crowd(2)
    single.sub("a", sid="a-long-subscription-id")
    payloads = [bytes([n]) * (n * 7 % 300) for n in range(256)]
    burst = b"".join(b"PUB a %d\r\n%b\r\n" % (len(payload), payload) for payload in payloads)
    for copies in (1, 2):
        double.sub("a")
        publisher.send(burst)
        publisher.flush()
        assert [msg.data for msg in single.take()] == payloads
        assert [msg.data for msg in double.take()] == [payload for payload in payloads for _ in range(copies)]
