//! The subjects of the request-and-response API. No two overlap, so a request has one answer.
//!
//! Pulls, direct gets and acks are not among them: only a consumer or a stream that exists listens for those.

use super::errors::ApiError;
use crate::subject::filter_matches;

/// Who has what it takes to answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answerer {
    /// The single writer of names and limits.
    Registry,
    /// The stream that the subject names.
    Stream,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Verb {
    AccountInfo,
    StreamCreate,
    StreamUpdate,
    StreamDelete,
    StreamNames,
    StreamList,
    StreamInfo,
    StreamPurge,
    MessageGet,
    MessageDelete,
    ConsumerCreate,
    DurableCreate,
    ConsumerDelete,
    ConsumerInfo,
    ConsumerNames,
    ConsumerList,
    Refuse(fn() -> ApiError),
}

#[derive(Debug)]
pub struct Endpoint {
    /// Its first wildcard stands for a stream, its second for a consumer, and a third for that consumer's filter.
    pub filter: &'static str,
    /// The `type` of its responses.
    pub response_type: &'static str,
    pub answerer: Answerer,
    pub(super) verb: Verb,
}

macro_rules! endpoints {
    ($($filter:literal, $response:literal, $answerer:ident, $verb:expr;)*) => {
        &[$(Endpoint {
            filter: concat!("$JS.API.", $filter),
            response_type: concat!("io.nats.jetstream.api.v1.", $response, "_response"),
            answerer: Answerer::$answerer,
            verb: $verb,
        }),*]
    };
}

const NO_CLUSTER: Verb = Verb::Refuse(ApiError::clustering_required);

macro_rules! unsupported {
    ($feature:literal) => {
        Verb::Refuse(|| ApiError::stream_failed(concat!("corelay does not support ", $feature)))
    };
}

impl Endpoint {
    pub const ALL: &[Self] = endpoints! {
        "INFO", "account_info", Registry, Verb::AccountInfo;
        "STREAM.CREATE.*", "stream_create", Registry, Verb::StreamCreate;
        "STREAM.UPDATE.*", "stream_update", Registry, Verb::StreamUpdate;
        "STREAM.DELETE.*", "stream_delete", Registry, Verb::StreamDelete;
        "STREAM.NAMES", "stream_names", Registry, Verb::StreamNames;
        "STREAM.LIST", "stream_list", Registry, Verb::StreamList;

        "STREAM.INFO.*", "stream_info", Stream, Verb::StreamInfo;
        "STREAM.PURGE.*", "stream_purge", Stream, Verb::StreamPurge;
        "STREAM.MSG.GET.*", "stream_msg_get", Stream, Verb::MessageGet;
        "STREAM.MSG.DELETE.*", "stream_msg_delete", Stream, Verb::MessageDelete;
        "CONSUMER.CREATE.*", "consumer_create", Stream, Verb::ConsumerCreate;
        "CONSUMER.CREATE.*.*", "consumer_create", Stream, Verb::ConsumerCreate;
        "CONSUMER.CREATE.*.*.>", "consumer_create", Stream, Verb::ConsumerCreate;
        "CONSUMER.DURABLE.CREATE.*.*", "consumer_create", Stream, Verb::DurableCreate;
        "CONSUMER.DELETE.*.*", "consumer_delete", Stream, Verb::ConsumerDelete;
        "CONSUMER.INFO.*.*", "consumer_info", Stream, Verb::ConsumerInfo;
        "CONSUMER.NAMES.*", "consumer_names", Stream, Verb::ConsumerNames;
        "CONSUMER.LIST.*", "consumer_list", Stream, Verb::ConsumerList;

        "STREAM.SNAPSHOT.*", "stream_snapshot", Registry, unsupported!("snapshots");
        "STREAM.RESTORE.*", "stream_restore", Registry, unsupported!("restoring a snapshot");
        "CONSUMER.PAUSE.*.*", "consumer_pause", Registry, unsupported!("pausing a consumer");
        "CONSUMER.UNPIN.*.*", "consumer_unpin", Registry, unsupported!("priority groups");
        "CONSUMER.RESET.*.*", "consumer_reset", Registry, unsupported!("resetting a consumer");
        "ACCOUNT.PURGE.*", "account_purge", Registry, unsupported!("purging an account");

        "STREAM.PEER.REMOVE.*", "stream_remove_peer", Registry, NO_CLUSTER;
        "STREAM.PEER.EVACUATE.*", "stream_evacuate_peer", Registry, NO_CLUSTER;
        "STREAM.CANCEL_MOVE.*", "stream_cancel_move", Registry, NO_CLUSTER;
        "STREAM.LEADER.STEPDOWN.*", "stream_leader_stepdown", Registry, NO_CLUSTER;
        "CONSUMER.PEER.REMOVE.*.*", "consumer_remove_peer", Registry, NO_CLUSTER;
        "CONSUMER.PEER.EVACUATE.*.*", "consumer_evacuate_peer", Registry, NO_CLUSTER;
        "CONSUMER.LEADER.STEPDOWN.*.*", "consumer_leader_stepdown", Registry, NO_CLUSTER;
        "META.LEADER.STEPDOWN", "meta_leader_stepdown", Registry, NO_CLUSTER;
        "META.RESCUE", "meta_rescue", Registry, NO_CLUSTER;
        "SERVER.REMOVE", "meta_server_remove", Registry, NO_CLUSTER;
        "SERVER.EVACUATE", "meta_server_evacuate", Registry, NO_CLUSTER;
        "ACCOUNT.STREAM.MOVE.*.*", "stream_update", Registry, NO_CLUSTER;
        "ACCOUNT.STREAM.CANCEL_MOVE.*.*", "stream_update", Registry, NO_CLUSTER;
    };

    pub fn find(subject: &[u8]) -> Option<&'static Self> {
        Self::ALL.iter().find(|endpoint| filter_matches(endpoint.filter.as_bytes(), subject))
    }

    /// The stream, consumer and filter that a matching `subject` names; each is empty if it names none.
    pub fn names<'a>(&self, subject: &'a [u8]) -> [&'a [u8]; 3] {
        let fixed_len = self.filter.find('*').unwrap_or(subject.len());
        let mut names = subject[fixed_len..].splitn(3, |&byte| byte == b'.');
        std::array::from_fn(|_| names.next().unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::subject::filters_overlap;

    #[test]
    fn no_subject_belongs_to_two_endpoints() {
        for (index, a) in Endpoint::ALL.iter().enumerate() {
            for b in &Endpoint::ALL[..index] {
                assert!(!filters_overlap(a.filter.as_bytes(), b.filter.as_bytes()), "{} {}", a.filter, b.filter);
            }
        }
    }

    #[test]
    fn names_come_from_the_wildcards() {
        let names = |subject: &'static str| Endpoint::find(subject.as_bytes()).map(|it| it.names(subject.as_bytes()));
        assert_eq!(names("$JS.API.INFO"), Some([&b""[..]; 3]));
        assert_eq!(names("$JS.API.CONSUMER.CREATE.S.C.a.>"), Some([&b"S"[..], b"C", b"a.>"]));
        assert_eq!(names("$JS.API.CONSUMER.MSG.NEXT.S.C"), None);
    }
}
