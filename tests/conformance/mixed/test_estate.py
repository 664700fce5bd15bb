"""The cases of JetStream across a leaf link, and of imports across every kind of link, with both kinds of server."""

import pytest

from gateways.test_sharing import (  # noqa: F401
    estate,
    test_a_queue_group_has_one_taker_wherever_its_members_are,
    test_a_streamed_response_comes_whole_from_the_far_leaf,
    test_an_imported_service_is_answered_between_any_two_places,
    test_an_imported_stream_reaches_every_place_once_from_every_place,
)
from leafnodes.test_jetstream_flows import (  # noqa: F401
    sides,
    test_a_bucket_is_written_read_and_watched_through_its_domain,
    test_a_pull_gets_its_batch_and_its_status_and_ends_with_its_client,
    test_a_push_consumer_follows_the_interest_across_the_link,
    test_flow_control_and_heartbeats_cross,
)


@pytest.fixture(autouse=True)
def one_kind_at_each_end(net, peer_listens):
    net.peers = {"hub", "e2", "w1_shop", "w1_buyer"} if peer_listens else {"leaf", "e1", "w1", "e2_shop", "e2_buyer"}
