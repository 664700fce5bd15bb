"""Queue groups share messages out, whichever connections their members are on."""

from itertools import chain

import pytest

from wire import eventually


def publish(publishers, subject, count):
    """Publish the numbers below `count`, spread over the publishers, and flush them."""
    for number in range(count):
        publishers[number % len(publishers)].pub(subject, str(number))
    for client in publishers:
        client.flush()


def join(members, subject, queue):
    for client in members:
        client.sub(subject, queue, "1")
    return members


@pytest.fixture
def numbers(received):
    return lambda clients: sorted(int(msg.data) for client in clients for msg in received(client))


def test_each_message_goes_to_exactly_one_member(crowd, numbers):
    members = join(crowd(), "jobs", "workers")
    publish(crowd(6), "jobs", 600)
    assert numbers(members) == list(range(600))


def test_a_single_publisher_keeps_every_member_busy(crowd, received):
    members = join(crowd(), "jobs", "workers")
    publish(crowd(1), "jobs", 1600)
    shares = [len(received(client)) for client in members]
    assert sum(shares) == 1600
    assert all(100 <= share <= 320 for share in shares), shares


def test_every_group_and_every_plain_subscriber_gets_everything(crowd, numbers):
    red, blue, plain = join(crowd(4), "jobs", "red"), join(crowd(3), "jobs", "blue"), join(crowd(3), "jobs", "")
    publish(crowd(3), "jobs", 120)
    for audience in [red, blue, *([client] for client in plain)]:
        assert numbers(audience) == list(range(120))


def test_one_group_name_over_different_matching_subjects_is_one_group(crowd, received):
    members = crowd(6)
    for client, subject in zip(members, ["jobs.eu", "jobs.*", "*.eu", "jobs.>", ">", "*.*"], strict=True):
        client.sub(subject, "workers")
    publish(crowd(3), "jobs.eu", 600)
    shares = [[int(msg.data) for msg in received(client)] for client in members]
    assert sorted(chain(*shares)) == list(range(600))
    assert all(shares)


def test_a_member_whose_subject_does_not_match_is_never_chosen(crowd, numbers):
    europe, america = join(crowd(3), "jobs.eu", "workers"), join(crowd(4), "jobs.us", "workers")
    publish(crowd(3), "jobs.eu", 90)
    assert (numbers(europe), numbers(america)) == (list(range(90)), [])


def test_members_on_one_connection_still_share(server, crowd, numbers):
    client = server.client()
    for _ in range(4):
        client.sub("jobs", "workers")
    publish(crowd(6), "jobs", 120)
    assert numbers([client]) == list(range(120))


def test_members_that_unsubscribe_leave_all_work_to_the_rest(crowd, numbers):
    members, publishers = join(crowd(6), "jobs", "workers"), crowd(3)
    while members:
        publish(publishers, "jobs", 60)
        assert numbers(members) == list(range(60))
        leaver = members.pop()
        leaver.send("UNSUB 1\r\n")
        leaver.flush()


def test_members_that_disconnect_stop_being_chosen(crowd, numbers):
    survivor, *leavers = join(crowd(), "jobs", "workers")
    publishers = crowd(3)
    for client in leavers:
        client.close()

    def survivor_gets_everything():
        publish(publishers, "jobs", 60)
        return numbers([survivor]) == list(range(60))

    eventually(survivor_gets_everything)


def test_members_that_reach_their_maximum_pass_the_rest_on(crowd, received):
    steady, *limited = join(crowd(7), "jobs", "workers")
    for client in limited:
        client.send("UNSUB 1 5\r\n")
        client.flush()
    # One pipelined burst, so that maxima are reached in the middle of a read.
    (publisher,) = crowd(1)
    publisher.send("".join(f"PUB jobs 3\r\n{n:03}\r\n" for n in range(700)))
    publisher.flush()
    shares = [[int(msg.data) for msg in received(client)] for client in [steady, *limited]]
    assert [len(share) for share in shares] == [670] + [5] * 6
    assert sorted(chain(*shares)) == list(range(700))


def test_a_publishing_member_with_echo_off_is_skipped_without_loss(crowd, numbers):
    publisher, *others = join(crowd(6, echo=False), "jobs", "workers")
    publish([publisher], "jobs", 200)
    assert (numbers([publisher]), numbers(others)) == ([], list(range(200)))
