"""How operations are spelled and how they may be cut into TCP segments."""

import time

SCRIPT = (
    b'CONNECT {"verbose":false,"headers":true}\r\n'
    b"SUB a.* 1\r\nSUB a.b q 2\r\nUNSUB 2\r\nPONG\r\n"
    b"PUB a.b r 4\r\nx\r\ny\r\n"
    b"HPUB a.c r 18 20\r\nNATS/1.0\r\nK: v\r\n\r\nhi\r\n"
    b"PUB a.d 0\r\n\r\nUNSUB 1 4\r\nPING\r\n"
)
ANSWER = b"MSG a.b 1 r 4\r\nx\r\ny\r\nHMSG a.c 1 r 18 20\r\nNATS/1.0\r\nK: v\r\n\r\nhi\r\nMSG a.d 1 0\r\n\r\nPONG\r\n"


def until_pong(client):
    data = b""
    while not data.endswith(b"PONG\r\n"):
        data += client.line() + b"\r\n"
    return data


def test_a_whole_conversation_fits_in_one_write(server):
    client = server.client(handshake=False)
    client.send(SCRIPT)
    assert until_pong(client) == ANSWER


def test_every_operation_survives_arriving_byte_by_byte(server):
    client = server.client(handshake=False)
    for byte in SCRIPT:
        client.send(bytes([byte]))
        time.sleep(0.002)
    assert until_pong(client) == ANSWER


def test_a_conversation_can_be_cut_in_two_at_any_byte(server):
    for cut in range(1, len(SCRIPT)):
        client = server.client(handshake=False)
        client.send(SCRIPT[:cut])
        time.sleep(0.002)
        client.send(SCRIPT[cut:])
        assert until_pong(client) == ANSWER, cut
        client.close()


def test_operation_names_ignore_case(server):
    client = server.client(handshake=False)
    client.send(
        'cOnNeCt {"verbose":false,"headers":true}\r\nsub a 1\r\nPuB a 1\r\nx\r\n'
        "hpub a 12 12\r\nNATS/1.0\r\n\r\n\r\nUnSub 1\r\npub a 1\r\ny\r\npong\r\npInG\r\n"
    )
    assert until_pong(client) == b"MSG a 1 1\r\nx\r\nHMSG a 1 12 12\r\nNATS/1.0\r\n\r\n\r\nPONG\r\n"


def test_tabs_and_runs_of_spaces_separate_arguments(server):
    client = server.client(protocol=0)
    client.send("SUB\t a \t q   7 \r\nPUB   a\t\tr \t2\t\r\nhi\r\nUNSUB \t7  \r\nPUB a 0\r\n\r\nPING\r\n")
    assert until_pong(client) == b"MSG a 7 r 2\r\nhi\r\nPONG\r\n"


def test_control_lines_may_end_in_a_bare_line_feed(server):
    client = server.client(handshake=False)
    client.send('CONNECT {"verbose":false}\nSUB a 1\nPUB a 2\nhi\r\nUNSUB 1\nPUB a 2\nno\r\nPING\n')
    assert until_pong(client) == b"MSG a 1 2\r\nhi\r\nPONG\r\n"


def test_each_pipelined_ping_gets_its_own_pong(server):
    client = server.client(protocol=0)
    client.send("SUB end 1\r\n" + "PING\r\n" * 300 + "PUB end 0\r\n\r\n")
    assert [client.line() for _ in range(301)] == [b"PONG"] * 300 + [b"MSG end 1 0"]


def test_a_stalled_half_message_holds_up_nobody(server, crowd, received):
    subscriber, stalled = server.client(), crowd()
    subscriber.sub("a")
    for client in stalled:
        client.send("PUB a 10\r\nhalf-")
    for client in crowd():
        client.pub("a", "whole")
        client.flush()
    assert [msg.data for msg in received(subscriber)] == [b"whole"] * 8
    for client in stalled:
        client.send("done!\r\n")
        client.flush()
    assert [msg.data for msg in received(subscriber)] == [b"half-done!"] * 8
