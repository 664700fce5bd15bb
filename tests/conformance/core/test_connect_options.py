"""What CONNECT switches on and off."""


def test_verbose_acknowledges_everything_but_ping_and_pong(server):
    client = server.client(handshake=False)
    client.connect(verbose=True, protocol=0)
    client.send("SUB a 1\r\nPUB b 0\r\n\r\nHPUB b 12 12\r\nNATS/1.0\r\n\r\n\r\nUNSUB 1\r\nUNSUB 99\r\nPONG\r\nPING\r\n")
    assert [client.line() for _ in range(7)] == [b"+OK"] * 6 + [b"PONG"]


def test_an_empty_connect_means_verbose_pedantic_and_echo(server):
    client = server.client(handshake=False)
    client.send("CONNECT {}\r\nSUB a 1\r\nPUB a 2\r\nhi\r\nPUB b.* 0\r\n\r\n")
    assert [client.line() for _ in range(6)] == [
        b"+OK",
        b"+OK",
        b"+OK",
        b"MSG a 1 2",
        b"hi",
        b"-ERR 'Invalid Publish Subject'",
    ]


def test_a_terminal_user_can_skip_connect(server):
    typist, other = server.client(handshake=False), server.client()
    typist.send("sub chat.* 1\r\n")
    assert typist.line() == b"+OK"
    sid = other.sub("answers")
    other.pub("chat.room", "hello")
    assert [typist.line(), typist.line()] == [b"MSG chat.room 1 5", b"hello"]
    typist.send("pub answers 2\r\nyo\r\n")
    assert typist.line() == b"+OK"
    assert other.next(sid).data == b"yo"


def test_unknown_null_and_escaped_connect_fields_are_accepted(server):
    client = server.client(handshake=False)
    client.send(
        'CONNECT { "verbose" : false, "name":"caf\\u00e9 \\"x\\"", "user":null, "later":{"a":[1,2.5,"}"]} } \r\n'
    )
    client.flush()


def test_credentials_are_ignored_when_none_are_required(server):
    client = server.client(user="someone", auth_token="anything", **{"pass": "whatever"})
    sid = client.sub("a")
    client.pub("a", "x")
    assert client.next(sid).data == b"x"


def test_pedantic_reports_a_wildcard_publish_yet_delivers_it(server, received):
    publisher, subscriber = server.client(pedantic=True), server.client()
    subscriber.sub("a.*")
    publisher.pub("a.*", "x")
    assert publisher.control() == b"-ERR 'Invalid Publish Subject'"
    publisher.flush()
    assert [msg.subject for msg in received(subscriber)] == ["a.*"]


def test_echo_off_hides_only_a_connections_own_messages(crowd, received):
    clients = crowd(echo=False)
    for client in clients:
        client.sub("room")
    for index, client in enumerate(clients):
        client.pub("room", str(index))
        client.flush()
    for index, client in enumerate(clients):
        assert sorted(int(msg.data) for msg in received(client)) == [n for n in range(8) if n != index]


def test_no_responders_without_headers_is_refused(server):
    client = server.client(handshake=False)
    client.connect(headers=False, no_responders=True)
    assert client.control() == b"-ERR 'no responders requires headers support'"
    assert client.closed()


def test_an_unknown_protocol_level_is_refused(server):
    client = server.client(handshake=False)
    client.connect(protocol=2)
    assert client.control() == b"-ERR 'invalid client protocol'"
    assert client.closed()
