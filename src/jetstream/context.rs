//! What a stream can reach on its shard.

use std::sync::Arc;

use super::Service;
use super::address::{Address, CommandKind};
use super::api::advisory::{Advisory, Client};
use super::api::{ApiError, response};
use super::output::{Outbox, OutputKind, OutputQueue, Parts};
use crate::base::ids::{AccountId, ClientId, ConnAddr, ShardId};
use crate::base::time::{Clock, Nanos, SteadyTime, Timestamp};
use crate::protocol::Message;
use crate::store::CommitId;
use crate::subject::Walk;

/// Whether a delivery to a subject may be made now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Nobody,
    /// Its reader has enough to be going on with.
    Busy,
    Ready,
}

pub trait Audience {
    /// `reader` is the connection that asked for the delivery, which need not be among those who get it.
    fn reach(&mut self, account: AccountId, subject: &[u8], reader: ConnAddr) -> Reach;
}

/// A message for a stream or for the API.
#[derive(Clone, Copy)]
pub struct Command<'a> {
    pub kind: CommandKind,
    pub message: Message<'a>,
    pub client: ClientId,
    pub conn: ConnAddr,
}

pub struct Context {
    pub shard: ShardId,
    pub service: Arc<Service>,
    /// The time of the event being handled, by a clock that never steps. Timers use it.
    pub now: SteadyTime,
    /// The sum of the steps that the time of day has made since that clock started from it.
    pub stepped: Nanos,
    /// Who sent the command that a stream is carrying out, or carried out last.
    pub client: ClientId,
    pub outputs: OutputQueue,
    /// Room to put together a reply subject, a header block or a payload.
    pub scratch: [Vec<u8>; 2],
    rng: fastrand::Rng,
    walk: Walk,
}

impl Context {
    pub fn new(shard: ShardId, service: Arc<Service>, seed: u64) -> Self {
        let (rng, scratch) = (fastrand::Rng::with_seed(seed), Default::default());
        Self {
            shard,
            service,
            now: SteadyTime::ZERO,
            stepped: Nanos::ZERO,
            client: ClientId::BROKER,
            outputs: OutputQueue::default(),
            scratch,
            rng,
            walk: Walk::default(),
        }
    }

    /// What timestamps show, and what is stored.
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

    pub fn has_listener(&mut self, (account, subject): (AccountId, &[u8])) -> bool {
        self.service.sublist.has_listener(self.shard, account, subject, &mut self.walk)
    }

    /// Sends a stream's advisory once `commit` is durable.
    pub fn advise(&mut self, outbox: &mut Outbox, commit: CommitId, advisory: &Advisory<'_>) {
        self.compose(advisory, |outputs, parts| outbox.push(outputs, commit, OutputKind::Publish, parts));
    }

    /// Hands an advisory to `send`, unless nobody listens for it.
    pub fn compose(&mut self, advisory: &Advisory<'_>, send: impl FnOnce(&mut OutputQueue, Parts<'_>)) {
        let [mut destination, mut payload] = std::mem::take(&mut self.scratch);
        destination.clear();
        advisory.write_subject(&mut destination);
        if self.has_listener((self.outputs.account, &destination)) {
            payload.clear();
            let id = self.random_name(22);
            advisory.write(&mut payload, &id, self.time_of_day(), self.service.domain());
            send(&mut self.outputs, Parts { destination: &destination, payload: &payload, ..Parts::default() });
        }
        self.scratch = [destination, payload];
    }

    /// Hands `send` the answer to an API request, and then the record of both for whoever audits them.
    pub fn answer(
        &mut self,
        command: &Command<'_>,
        answer: &Answer,
        mut send: impl FnMut(&mut OutputQueue, OutputKind, Parts<'_>),
    ) {
        let message = &command.message;
        send(
            &mut self.outputs,
            OutputKind::Answer,
            Parts { destination: message.reply(), payload: &answer.json, ..Parts::default() },
        );
        let js_account = self.service.registry.js_account(self.outputs.account);
        if js_account.is_served() {
            js_account.api.count(answer.is_error);
            self.service.registry.api.count(answer.is_error);
        }
        if !answer.is_error && message.subject.starts_with(b"$JS.API.STREAM.MSG.GET.") {
            return;
        }
        let service = Arc::clone(&self.service);
        let audit = Advisory::Audit {
            server: &service.server_name,
            client: &Client::of(message.headers(), &js_account.name),
            subject: message.subject,
            request: message.payload(),
            response: &answer.json,
        };
        self.compose(&audit, |outputs, parts| send(outputs, OutputKind::Publish, parts));
    }

    /// For an answer that waits for no commit.
    pub fn answer_now(&mut self, command: &Command<'_>, answer: &Answer) {
        self.answer(command, answer, |outputs, way, parts| outputs.push(way, parts));
    }

    pub fn set_congested(&self, address: Address, is_congested: bool) {
        self.service.rings.set_congested(self.shard, address.conn().conn(), is_congested);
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
