//! The subjects of the request-and-response API. No two overlap, so a request has one answer.
//!
//! Pulls, direct gets and acks are not among them: only a consumer or a stream that exists listens for those.

use super::consumer::control::Control;
use super::errors::ApiError;
use crate::subject::filter_matches;

#[derive(Debug, Clone, Copy)]
pub(super) enum Verb {
    AccountInfo,
    AccountPurge,
    StreamCreate,
    StreamUpdate,
    StreamDelete,
    StreamNames,
    StreamList,
    StreamInfo,
    StreamPurge,
    StreamSnapshot,
    StreamRestore,
    MessageGet,
    MessageDelete,
    ConsumerCreate,
    DurableCreate,
    ConsumerDelete,
    ConsumerInfo,
    ConsumerNames,
    ConsumerList,
    ConsumerControl(fn(&[u8], bool) -> Result<Control, ApiError>),
    Refuse(fn() -> ApiError),
}

#[derive(Debug)]
pub struct Endpoint {
    /// Its first wildcard stands for a stream, its second for a consumer, and a third for that consumer's filter.
    pub filter: &'static str,
    /// The `type` of its responses.
    pub response_type: &'static str,
    pub(super) verb: Verb,
}

macro_rules! endpoints {
    ($($filter:literal, $response:literal, $verb:expr;)*) => {
        &[$(Endpoint {
            filter: concat!("$JS.API.", $filter),
            response_type: concat!("io.nats.jetstream.api.v1.", $response, "_response"),
            verb: $verb,
        }),*]
    };
}

const NO_CLUSTER: Verb = Verb::Refuse(ApiError::clustering_required);

impl Endpoint {
    pub const ALL: &[Self] = endpoints! {
        "INFO", "account_info", Verb::AccountInfo;
        "STREAM.CREATE.*", "stream_create", Verb::StreamCreate;
        "STREAM.UPDATE.*", "stream_update", Verb::StreamUpdate;
        "STREAM.DELETE.*", "stream_delete", Verb::StreamDelete;
        "STREAM.NAMES", "stream_names", Verb::StreamNames;
        "STREAM.LIST", "stream_list", Verb::StreamList;

        "STREAM.INFO.*", "stream_info", Verb::StreamInfo;
        "STREAM.PURGE.*", "stream_purge", Verb::StreamPurge;
        "STREAM.SNAPSHOT.*", "stream_snapshot", Verb::StreamSnapshot;
        "STREAM.RESTORE.*", "stream_restore", Verb::StreamRestore;
        "STREAM.MSG.GET.*", "stream_msg_get", Verb::MessageGet;
        "STREAM.MSG.DELETE.*", "stream_msg_delete", Verb::MessageDelete;
        "CONSUMER.CREATE.*", "consumer_create", Verb::ConsumerCreate;
        "CONSUMER.CREATE.*.*", "consumer_create", Verb::ConsumerCreate;
        "CONSUMER.CREATE.*.*.>", "consumer_create", Verb::ConsumerCreate;
        "CONSUMER.DURABLE.CREATE.*.*", "consumer_create", Verb::DurableCreate;
        "CONSUMER.DELETE.*.*", "consumer_delete", Verb::ConsumerDelete;
        "CONSUMER.INFO.*.*", "consumer_info", Verb::ConsumerInfo;
        "CONSUMER.NAMES.*", "consumer_names", Verb::ConsumerNames;
        "CONSUMER.LIST.*", "consumer_list", Verb::ConsumerList;

        "CONSUMER.PAUSE.*.*", "consumer_pause", Verb::ConsumerControl(Control::pause);
        "CONSUMER.UNPIN.*.*", "consumer_unpin", Verb::ConsumerControl(Control::unpin);
        "CONSUMER.RESET.*.*", "consumer_reset", Verb::ConsumerControl(Control::reset);
        "ACCOUNT.PURGE.*", "account_purge", Verb::AccountPurge;

        "STREAM.PEER.REMOVE.*", "stream_remove_peer", NO_CLUSTER;
        "STREAM.PEER.EVACUATE.*", "stream_evacuate_peer", NO_CLUSTER;
        "STREAM.CANCEL_MOVE.*", "stream_cancel_move", NO_CLUSTER;
        "STREAM.LEADER.STEPDOWN.*", "stream_leader_stepdown", NO_CLUSTER;
        "CONSUMER.PEER.REMOVE.*.*", "consumer_remove_peer", NO_CLUSTER;
        "CONSUMER.PEER.EVACUATE.*.*", "consumer_evacuate_peer", NO_CLUSTER;
        "CONSUMER.LEADER.STEPDOWN.*.*", "consumer_leader_stepdown", NO_CLUSTER;
        "META.LEADER.STEPDOWN", "meta_leader_stepdown", NO_CLUSTER;
        "META.RESCUE", "meta_rescue", NO_CLUSTER;
        "SERVER.REMOVE", "meta_server_remove", NO_CLUSTER;
        "SERVER.EVACUATE", "meta_server_evacuate", NO_CLUSTER;
        "ACCOUNT.STREAM.MOVE.*.*", "stream_update", NO_CLUSTER;
        "ACCOUNT.STREAM.CANCEL_MOVE.*.*", "stream_update", NO_CLUSTER;
    };

    pub fn find(subject: &[u8]) -> Option<&'static Self> {
        Self::ALL.iter().find(|endpoint| filter_matches(endpoint.filter.as_bytes(), subject))
    }

    /// Its wildcard stands for an account, and not for a stream.
    pub fn is_account_purge(&self) -> bool {
        matches!(self.verb, Verb::AccountPurge)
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
