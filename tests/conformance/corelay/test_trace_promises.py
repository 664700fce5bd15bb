"""A message trace stays exact while the members of a queue group leave."""


def test_each_report_names_the_member_that_got_the_message_while_others_leave(server):
    tracer, publisher, members = server.client(), server.client(), [server.client() for _ in range(8)]
    tracer.sub("trace")
    members[0].sub("a", "q")
    for number in range(2000):
        if number % 10 == 0:
            members[1 + number // 10 % 7].send(f"UNSUB 1\r\nSUB a q 1\r\n{'UNSUB 1 3' if number % 20 else 'PONG'}\r\n")
        publisher.pub("a", str(number), headers={"Nats-Trace-Dest": "trace", "Number": str(number)})
    reports = [tracer.next().json() for _ in range(2000)]
    named = [(int(it["request"]["header"]["Number"][0]), event["cid"]) for it in reports for event in it["events"][1:]]
    got = [(int(msg.data), member.info["client_id"]) for member in members for msg in member.take()]
    assert sorted(named) == sorted(got)
    assert sorted(number for number, _ in got) == list(range(2000))
