"""Request-reply and the no-responders status."""

from functools import partial

from wire import eventually


def test_each_requester_gets_its_own_answer(server, crowd):
    responder, requesters = server.client(), crowd()
    responder.sub("double")
    for index, client in enumerate(requesters):
        client.sub(f"_INBOX.{index}.*")
        client.pub("double", str(index), f"_INBOX.{index}.token")
    for _ in requesters:
        request = responder.next()
        responder.pub(request.reply, str(int(request.data) * 2))
    for index, client in enumerate(requesters):
        reply = client.next()
        assert (reply.subject, reply.reply, int(reply.data)) == (f"_INBOX.{index}.token", None, index * 2)


def test_an_inbox_subscribed_in_the_same_write_as_the_request_gets_the_reply(server, crowd):
    responder = server.client()
    responder.sub("service")
    for number, client in enumerate(crowd() * 10):
        client.send(f"SUB in.{number} {number}\r\nUNSUB {number} 1\r\nPUB service in.{number} 0\r\n\r\n")
        responder.pub(responder.next().reply, "done")
        assert client.next(str(number)).data == b"done"


def test_a_scattered_request_gathers_every_answer(server, crowd, received):
    requester, responders = server.client(), crowd()
    for client in responders:
        client.sub("census")
    inbox, _ = requester.inbox()
    requester.pub("census", reply=inbox)
    for index, client in enumerate(responders):
        client.pub(client.next().reply, str(index))
        client.flush()
    assert sorted(int(msg.data) for msg in received(requester)) == list(range(8))


def test_a_request_nobody_hears_gets_a_503_naming_the_subject(server):
    client = server.client(protocol=0)
    client.send("SUB in.* 9\r\nPUB no.one in.1 2\r\nhi\r\nPING\r\n")
    assert [client.line() for _ in range(6)] == [
        b"HMSG in.1 9 38 38",
        b"NATS/1.0 503",
        b"Nats-Subject: no.one",
        b"",
        b"",
        b"PONG",
    ]


def test_there_is_no_503_unless_the_client_asked_for_it(server, received):
    client = server.client(no_responders=False)
    client.pub("nobody", reply=client.inbox()[0])
    assert received(client) == []


def test_a_503_goes_only_to_the_requesting_connection(server, crowd, received):
    requester, bystanders = server.client(), crowd(6)
    for client in bystanders:
        client.sub("in.>")
    requester.pub("nobody", reply="in.unsubscribed")
    requester.sub("in.mine")
    requester.pub("nobody", reply="in.mine")
    assert [(msg.subject, msg.status) for msg in received(requester)] == [("in.mine", (503, ""))]
    assert all(received(client) == [] for client in bystanders)


def test_a_silent_listener_on_any_connection_prevents_the_503(server, crowd, received):
    server.client().sub("service.>")
    server.client().sub("pool", "workers")
    for client in crowd():
        inbox, _ = client.inbox()
        client.pub("service.a", reply=inbox)
        client.pub("pool", reply=inbox)
        assert received(client) == []


def test_with_echo_off_a_clients_own_subscription_is_not_a_responder(server):
    client = server.client(echo=False)
    client.sub("service")
    assert client.request("service").status == (503, "")


def test_the_503_returns_as_soon_as_the_last_responder_has_unsubscribed(server, crowd, received):
    responder = server.client()
    for client in crowd():
        inbox, _ = client.inbox()
        responder.sub("service", sid="1")
        client.pub("service", reply=inbox)
        responder.next()
        responder.send("UNSUB 1\r\n")
        responder.flush()
        client.pub("service", reply=inbox)
        assert [msg.status for msg in received(client)] == [(503, "")]


def test_the_503_returns_once_the_last_responder_has_disconnected(server, crowd, received):
    responder = server.client()
    responder.sub("service")
    responder.close()

    def unanswered(client):
        client.pub("service", reply="in")
        return [msg.status for msg in received(client)] == [(503, "")]

    for client in crowd(6):
        sid = client.sub("in")
        eventually(partial(unanswered, client))
        client.send(f"UNSUB {sid}\r\n")
