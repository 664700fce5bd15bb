//! What a stream is lent for each event: the time, its shard's outputs, and its [`Host`].

use std::sync::Arc;

use super::address::CommandKind;
use super::api::advisory::{Advisory, Client};
use super::api::message::status;
use super::api::{ApiError, Endpoint, PubAck, response};
use super::host::{Host, SharedLimits};
use super::output::{Outbox, OutputKind, OutputQueue, Parts};
use crate::base::ids::{AccountId, ClientId, ConnAddr, ShardId};
use crate::base::time::{Clock, Nanos, SteadyTime, Timestamp};
use crate::protocol::Message;
use crate::store::CommitId;
use crate::subject::Walk;

/// Whether a delivery to a subject may be made now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    /// Nobody subscribes to the subject.
    NoInterest,
    /// The reader's connection has enough output waiting.
    Busy,
    Ready,
}

/// The connections that deliveries go to. Unlike the [`Host`], this is lent to a stream only for its slice of a turn,
/// since it borrows the shard's connections. It is asked before every delivery, so calls to it are dispatched statically.
pub trait Subscribers {
    /// `reader` is the connection that asked for the delivery, which need not be among those that get it.
    fn readiness(&mut self, account: AccountId, subject: &[u8], reader: ConnAddr) -> Readiness;
}

/// A message for a stream or for the API.
#[derive(Clone, Copy)]
pub struct Command<'a> {
    pub kind: CommandKind,
    pub message: Message<'a>,
    pub client: ClientId,
    pub conn: ConnAddr,
}

/// All the streams of a shard share one context.
pub struct Context {
    pub host: Arc<dyn Host>,
    pub limits: SharedLimits,
    /// The time of the event being handled, by a clock that never steps. Timers use it.
    pub now: SteadyTime,
    /// The sum of the steps that the time of day has made since that clock started from it.
    pub stepped: Nanos,
    /// Who sent the command that a stream is carrying out, or carried out last.
    pub client: ClientId,
    pub outputs: OutputQueue,
    /// Room to put together a reply subject, a header block or a payload.
    pub scratch: [Vec<u8>; 2],
    shard: ShardId,
    rng: fastrand::Rng,
    walk: Walk,
}

impl Context {
    pub fn new(shard: ShardId, host: Arc<dyn Host>, seed: u64) -> Self {
        Self {
            limits: host.shared_limits(),
            host,
            now: SteadyTime::ZERO,
            stepped: Nanos::ZERO,
            client: ClientId::BROKER,
            outputs: OutputQueue::default(),
            scratch: Default::default(),
            shard,
            rng: fastrand::Rng::with_seed(seed),
            walk: Walk::default(),
        }
    }

    #[inline]
    pub fn shard(&self) -> ShardId {
        self.shard
    }

    /// The time that timestamps show, and that is stored.
    #[inline]
    pub fn time_of_day(&self) -> Timestamp {
        self.now.time_of_day(self.stepped)
    }

    #[inline]
    pub fn clock(&self) -> Clock {
        Clock { now: self.now, time_of_day: self.time_of_day() }
    }

    pub fn random(&mut self) -> u64 {
        self.rng.u64(..)
    }

    pub fn random_name(&mut self, len: usize) -> String {
        (0..len).map(|_| self.rng.alphanumeric()).collect()
    }

    /// Whether a message to `subject` would reach anybody.
    pub fn has_interest(&mut self, account: AccountId, subject: &[u8]) -> bool {
        self.host.has_interest(self.shard, account, subject, &mut self.walk)
    }

    /// Sends a stream's advisory once `commit` is durable.
    pub fn advise(&mut self, outbox: &mut Outbox, commit: CommitId, advisory: &Advisory<'_>) {
        self.compose(advisory, |outputs, parts| outbox.push(outputs, commit, OutputKind::Publish, parts));
    }

    /// Hands an advisory to `send`, unless nobody subscribes to it.
    pub fn compose(&mut self, advisory: &Advisory<'_>, send: impl FnOnce(&mut OutputQueue, Parts<'_>)) {
        let [mut destination, mut payload] = std::mem::take(&mut self.scratch);
        destination.clear();
        advisory.write_subject(&mut destination);
        if self.has_interest(self.outputs.account, &destination) {
            payload.clear();
            let id = self.random_name(22);
            advisory.write(&mut payload, &id, self.time_of_day(), self.host.domain());
            send(&mut self.outputs, Parts { destination: &destination, payload: &payload, ..Parts::default() });
        }
        self.scratch = [destination, payload];
    }

    /// Hands `send` the answer to an API request, and then the audit advisory that records both.
    pub fn answer(
        &mut self,
        command: &Command<'_>,
        answer: &Answer,
        mut send: impl FnMut(&mut OutputQueue, OutputKind, Parts<'_>),
    ) {
        let message = &command.message;
        let parts = Parts { destination: message.reply(), payload: &answer.json, ..Parts::default() };
        send(&mut self.outputs, OutputKind::Answer, parts);
        let account_name = self.host.count_request(self.outputs.account, answer.is_error);
        if !answer.is_error && message.subject.starts_with(b"$JS.API.STREAM.MSG.GET.") {
            return;
        }
        let host = Arc::clone(&self.host);
        let audit = Advisory::Audit {
            server: host.server_name(),
            client: &Client::of(message.headers(), &account_name),
            subject: message.subject,
            request: message.payload(),
            response: &answer.json,
        };
        self.compose(&audit, |outputs, parts| send(outputs, OutputKind::Publish, parts));
    }

    /// Sends an answer that waits for no commit.
    pub fn answer_now(&mut self, command: &Command<'_>, answer: &Answer) {
        self.answer(command, answer, |outputs, kind, parts| outputs.push(kind, parts));
    }

    /// Has the outputs of `act` go to the account that sent the request with this subject. That is the current stream's
    /// own account, except for an account purge, which the system account sends.
    pub fn as_sender_of(&mut self, subject: &[u8], act: impl FnOnce(&mut Self)) {
        let own = self.outputs.account;
        if Endpoint::find(subject).is_some_and(Endpoint::is_account_purge) {
            self.outputs.account = self.host.system_account();
        }
        act(self);
        self.outputs.account = own;
    }

    /// Answers or resubmits a command whose stream was deleted while the command was on its way.
    pub fn turn_away(&mut self, Command { kind, message, .. }: &Command<'_>) {
        let to_sender = Parts { destination: message.reply(), ..Parts::default() };
        match kind {
            CommandKind::Request | CommandKind::Api => {
                let (destination, reply, headers, payload) =
                    (message.subject, message.reply(), message.headers(), message.payload());
                let parts = Parts { destination, reply, headers, payload, ..Parts::default() };
                self.as_sender_of(message.subject, |cx| cx.outputs.push(OutputKind::Resubmit, parts));
            }
            CommandKind::Publish | CommandKind::Traced => {
                if *kind == CommandKind::Traced {
                    self.outputs.refuse_traced(message.subject, "", &ApiError::stream_not_found());
                }
                let mut payload = Vec::new();
                PubAck::new("").write_error(&mut payload, &ApiError::stream_not_found());
                self.outputs.push(OutputKind::Publish, Parts { payload: &payload, ..to_sender });
            }
            CommandKind::Pull => {
                self.outputs.push(OutputKind::Publish, Parts { headers: status::CONSUMER_DELETED, ..to_sender })
            }
            CommandKind::Ack | CommandKind::DirectGet => {
                self.outputs.push(OutputKind::Publish, Parts { headers: status::UNAVAILABLE, ..to_sender })
            }
            CommandKind::FlowControl
            | CommandKind::Interest
            | CommandKind::DeadLetter
            | CommandKind::Transfer
            | CommandKind::Copy => {}
        }
    }
}

/// A response of the API.
pub struct Answer {
    json: Vec<u8>,
    is_error: bool,
}

impl Answer {
    pub fn new(response_type: &str, body: &impl serde::Serialize) -> Self {
        let mut json = Vec::new();
        response::write(&mut json, response_type, body);
        Self { json, is_error: false }
    }

    pub fn error(response_type: &str, error: &ApiError) -> Self {
        let mut json = Vec::new();
        response::write_error(&mut json, response_type, error);
        Self { json, is_error: true }
    }
}
