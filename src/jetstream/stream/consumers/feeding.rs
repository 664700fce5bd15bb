//! A stream as an origin: the consumers through which mirrors and sources read it.
//!
//! A stream that keeps messages by its limits feeds a copy through a hidden consumer, which is never logged. One that
//! keeps them for its consumers uses a durable one, whose messages stay until the copy answers flow control with how
//! far it has stored them.

use hashbrown::HashSet;

use super::ConsumerManager;
use crate::base::ids::{ClientId, StreamSeq};
use crate::base::time::Nanos;
use crate::jetstream::api::message::headers;
use crate::jetstream::api::message::source_wire::{self, IDENTITY_HEADER, LastCopied, OriginIdentity, SourcingStream};
use crate::jetstream::api::{AckPolicy, ApiError, Body, ConsumerConfig, Retention, StreamConfig};
use crate::jetstream::consumer::{Consumer, ConsumerId, Progress};
use crate::jetstream::context::{Answer, Command, Context};
use crate::jetstream::output::{OutputKind, Parts};
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::jetstream::stream::state::StreamState;
use crate::store::{Wait, cost};

/// Consumers of one stream, beyond which it feeds no further copy. No configured limit counts those.
const CONSUMERS_MAX: usize = 1 << 16;
/// What follows the name that a copy asks for in that of a hidden consumer, after a dash.
const SUFFIX_LEN: usize = 8;

/// The durable consumer that stands for a hidden one.
fn made_durable(config: ConsumerConfig) -> ConsumerConfig {
    ConsumerConfig {
        direct: false,
        mem_storage: false,
        durable_name: config.name.clone(),
        ack_policy: AckPolicy::FlowControl,
        ack_wait: Nanos::ZERO,
        max_deliver: 0,
        inactive_threshold: Nanos::ZERO,
        ..config
    }
}

impl ConsumerManager<'_> {
    /// Answers a request that a copy makes, and returns whether it was one.
    pub fn serve_copy(
        &mut self,
        cx: &mut Context,
        command: &Command<'_>,
        (kind, consumer): (&str, &str),
        body: &Result<Body, ApiError>,
    ) -> Result<bool, Wait> {
        let Command { message, .. } = command;
        let expected = headers::find(message.headers(), IDENTITY_HEADER.as_bytes());
        let last_copied = || LastCopied::read(message.headers());
        let outcome = match body {
            // Only a copy is free of a stream's limits. A client that sets `direct` or `sourcing` goes the ordinary way.
            // Beyond a link, the two cannot be told apart.
            Ok(Body::ConsumerCreate { .. })
                if ![ClientId::BROKER, ClientId::BEYOND_A_LINK].contains(&command.client) =>
            {
                return Ok(false);
            }
            Ok(Body::ConsumerCreate { config, .. }) if config.feeds_a_copy() => {
                check_expectations(self.stream.state, expected, last_copied())
                    .and_then(|()| self.create_feed(cx, (**config).clone()))
            }
            _ if expected.is_some() && message.subject.starts_with(b"$JS.API.CONSUMER.RESET.") => {
                let id =
                    check_expectations(self.stream.state, None, last_copied()).and_then(|()| Ok(self.find(consumer)?));
                id.map(|id| self.rewind_feed(cx, id, StreamSeq::MAX))
            }
            _ => return Ok(false),
        };
        let answer = match outcome {
            Ok(id) => Answer::new(kind, &self.describe(cx, id)?),
            Err(CommandError::Refused(error)) => Answer::error(kind, &error),
            Err(CommandError::Wait) => return Err(Wait),
        };
        let block = OriginIdentity::headers(self.stream.state.created());
        self.stream.state.log_progress();
        self.stream.state.store_mut().require();
        cx.answer(command, &answer, |outputs, kind, parts| {
            let headers = if kind == OutputKind::Answer { &block } else { parts.headers };
            self.stream.outbox.push(outputs, self.stream.state.store().required(), kind, Parts { headers, ..parts });
        });
        Ok(true)
    }

    fn create_feed(&mut self, cx: &mut Context, mut config: ConsumerConfig) -> Result<ConsumerId, CommandError> {
        if config.direct && config.sourcing && !config.name.is_empty() {
            if self.stream.state.keeps_for_consumers() || self.find(&config.name).is_ok() {
                config = made_durable(config);
            } else {
                config.name = format!("{}-{}", config.name, cx.random_name(SUFFIX_LEN));
            }
        }
        let mut config = self.checked_feed(config)?;
        if config.name.is_empty() {
            config.name = cx.random_name(2 * SUFFIX_LEN);
        }
        let Ok(id) = self.find(&config.name) else {
            refuse_if(self.stream.state.consumers().len() >= CONSUMERS_MAX, ApiError::maximum_consumers)?;
            let id = self.add(cx, config)?;
            self.delete_superseded_feeds(cx, id, true);
            return Ok(id);
        };
        let old = self.stream.state.consumers()[id].config();
        let is_same_kind = (old.direct, old.sourcing, old.ack_policy, old.mem_storage, old.is_push())
            == (config.direct, config.sourcing, config.ack_policy, config.mem_storage, config.is_push());
        refuse_if(!is_same_kind || old.flow_control != config.flow_control, || {
            ApiError::consumer_create_failed("direct, sourcing and the settings that they imply can not be updated")
        })?;
        // A copy that was restored, or has a wider filter now, wants messages that its consumer has passed.
        let wanted = self.start_of(&config)?;
        let old = self.stream.state.consumers()[id].config();
        (config.deliver_policy, config.opt_start_seq) = (old.deliver_policy, old.opt_start_seq);
        (config.opt_start_time, config.pause_until) = (old.opt_start_time, old.pause_until);
        let id = if *old == config { id } else { self.update(cx, id, config)? };
        self.rewind_feed(cx, id, wanted);
        self.delete_superseded_feeds(cx, id, false);
        Ok(id)
    }

    /// A consumer's name depends on the account and the domain of its copy. So a restore or an import can bring one
    /// along that the copy will never ask for again, and for which the stream would keep every message. It goes once
    /// the copy has another with the same filters.
    ///
    /// A namesake in another account may read this stream too, so that account's consumer gives way only to one that
    /// `is_new`, and only if nobody reads it.
    fn delete_superseded_feeds(&mut self, cx: &mut Context, id: ConsumerId, is_new: bool) {
        let config = self.stream.state.consumers()[id].config();
        let is_local = |it: &SourcingStream<'_>| {
            *it.account == *self.stream.account.name && source_wire::is_local_delivery(&config.deliver_subject)
        };
        let Some(sourcing_stream) = SourcingStream::of(config).filter(|it| !config.direct && is_local(it)) else {
            return;
        };
        let prefix = source_wire::consumer_prefix(sourcing_stream.role);
        let is_of_same_copy = |other: &ConsumerConfig| {
            other.sourcing
                && other.filters() == config.filters()
                && source_wire::is_local_delivery(&other.deliver_subject)
                && SourcingStream::of(other).is_some_and(|it| {
                    it.stream == sourcing_stream.stream && (is_new || it.account == sourcing_stream.account)
                })
        };
        let feeds = self.stream.state.consumers().listed_after(prefix.as_bytes());
        let mut others: Vec<_> =
            feeds.take_while(|&it| self.stream.state.consumers()[it].config().name.starts_with(prefix)).collect();
        self.stream.state.store().charge(others.len() as u32 * cost::MATCH);
        others.retain(|&other| other != id && is_of_same_copy(self.stream.state.consumers()[other].config()));
        let Some(copy) =
            others.first().and_then(|_| cx.host.stream_config(self.stream.address.account, sourcing_stream.stream))
        else {
            return;
        };
        let names: HashSet<_> = sourcing_stream.consumer_names(copy.origins()).into_iter().collect();
        others.retain(|&other| !names.contains(&self.stream.state.consumers()[other].config().name));
        for other in others {
            self.stream.with_consumer(cx, other, Consumer::refresh_subscriber);
            if !self.stream.state.consumers()[other].is_bound() {
                self.delete(cx, other);
            }
        }
    }

    /// The stream's `consumer_limits` are for its users' consumers.
    fn checked_feed(&self, config: ConsumerConfig) -> Result<ConsumerConfig, ApiError> {
        let stream = StreamConfig { consumer_limits: Default::default(), ..(**self.stream.state.config()).clone() };
        let config = ConsumerConfig { mem_storage: config.mem_storage || config.direct, ..config };
        config.checked(&stream, &self.stream.account.effective_limits().consumers, false)
    }

    /// See [`Consumer::rewind_for_reader`]. A request may wait after this, and then call it again.
    fn rewind_feed(&mut self, cx: &mut Context, id: ConsumerId, wanted: StreamSeq) -> ConsumerId {
        if self.stream.state.consumers_mut()[id].rewind_for_reader(cx.now, wanted) {
            self.stream.state.log_consumer(id);
        }
        id
    }

    /// Comes before an update that has the stream keep messages for its consumers, of which a copy must then be one.
    /// Each durable consumer starts where its hidden one did, since only the copy knows how much of that is safe.
    pub fn make_feeds_durable(&mut self, cx: &mut Context, new: &StreamConfig) -> Result<(), CommandError> {
        if self.stream.state.keeps_for_consumers() || new.retention == Retention::Limits {
            return Ok(());
        }
        let is_hidden_feed = |id: &ConsumerId| {
            self.stream.state.consumers()[*id].config().direct && self.stream.state.consumers()[*id].config().sourcing
        };
        for id in self.stream.state.consumers().ids().filter(is_hidden_feed).collect::<Vec<_>>() {
            let mut config = self.stream.state.consumers()[id].config().clone();
            let Some((name, _)) = config.name.rsplit_once('-') else { continue };
            config.name = name.into();
            if self.find(&config.name).is_err() {
                // Nobody listens here. The copy gives a subject when it asks again.
                config.deliver_subject = format!("$JS.M.{}", cx.random_name(2 * SUFFIX_LEN));
                let config = self.checked_feed(made_durable(config))?;
                let progress = Progress::starting_at(self.start_of(&config)?);
                let twin = Consumer::new(self.stream.name(), config, cx.time_of_day(), StreamSeq::NONE);
                self.register(cx, twin.with_progress(progress));
            }
            self.delete(cx, id);
        }
        Ok(())
    }
}

/// Refuses a copy that has come to where it is in another stream of this name, or in messages that this one has lost.
fn check_expectations(
    state: &StreamState,
    identity: Option<&[u8]>,
    last_copied: Option<LastCopied>,
) -> Result<(), CommandError> {
    let own = source_wire::identity(state.created());
    let is_same = identity.is_none_or(|expected| expected == own.as_bytes())
        && last_copied.map_or(Ok(true), |last| has_had(state, &last))?;
    refuse_if(!is_same, || ApiError::identity_mismatch(&own))
}

/// Whether the copy's last message is one of this stream's, as far as the messages that are left can tell.
fn has_had(state: &StreamState, LastCopied { seq, times }: &LastCopied) -> Result<bool, Wait> {
    let (seq, totals) = (StreamSeq(*seq), state.store().totals());
    if totals.last_seq < seq {
        return Ok(false);
    }
    let next_time = match state.store().first_from(seq)? {
        Some(found) if found.entry.seq == seq => return Ok(times.contains(&found.entry.time)),
        next => next.map_or(totals.last_time, |next| next.entry.time),
    };
    // This stream issued that sequence itself, and is younger than the message. A creation time that is later than what
    // follows only shows that the clock has stepped back.
    let is_younger = *times.end() < state.created() && state.created() <= next_time;
    if state.began_empty() && state.config().first_seq <= seq.0 && is_younger {
        return Ok(false);
    }
    // A newer message under an earlier sequence shows that the sequences were issued again. If it is also newer than
    // what follows, it only shows that the clock has stepped back.
    let after = times.end().saturating_add(Nanos(1));
    let newer = state.store().first_from(state.store().seq_from_time(after)?)?;
    Ok(!newer.is_some_and(|it| it.entry.seq < seq && (after..=next_time).contains(&it.entry.time)))
}
