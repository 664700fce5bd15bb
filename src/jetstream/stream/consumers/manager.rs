//! Creates, updates, controls, describes and deletes a stream's consumers, and logs each change.

use crate::base::ids::StreamSeq;
use crate::jetstream::api::advisory::Action;
use crate::jetstream::api::consumer::control::{Control, Paused, Unpinned, WasReset};
use crate::jetstream::api::response::{ConsumerInfo, Consumers, INFOS_MAX, Page};
use crate::jetstream::api::{Admission, ApiError, ConsumerAction, ConsumerConfig, DeliverPolicy, GivenTime, Retention};
use crate::jetstream::catalog::listing::Listing;
use crate::jetstream::consumer::{Consumer, ConsumerId};
use crate::jetstream::context::{Answer, Context};
use crate::jetstream::stream::access::StreamAccess;
use crate::jetstream::stream::error::CommandError;
use crate::jetstream::stream::retention::Cleanup;
use crate::jetstream::stream::stage::Stage;
use crate::jetstream::stream::state::OwedSweep;
use crate::store::{Filter, Wait};

const GENERATED_NAME_LEN: usize = 8;

/// What a stream lends for one change to its consumers. It removes no message: a sweep does that afterwards.
pub struct ConsumerManager<'a> {
    pub(super) stream: StreamAccess<'a>,
    /// Keeps the search for a consumer's start, and its cursor, while the command waits.
    pub(super) stage: &'a mut Stage,
    pub(super) cleanup: &'a mut Cleanup,
    pub(super) listing: &'a Listing,
}

impl ConsumerManager<'_> {
    pub fn find(&self, name: &str) -> Result<ConsumerId, ApiError> {
        self.stream.state.consumers().find(name.as_bytes()).ok_or_else(ApiError::consumer_not_found)
    }

    /// Serves a client's request to create a consumer, which may update one that exists or find nothing to change.
    pub fn create(
        &mut self,
        cx: &mut Context,
        mut config: ConsumerConfig,
        action: ConsumerAction,
        pedantic: bool,
    ) -> Result<ConsumerInfo, CommandError> {
        let defaults = self.stream.account.effective_limits().consumers;
        if let Ok(id) = self.find(&config.name) {
            config.pause_until = self.stream.state.consumers()[id].config().pause_until;
        }
        let mut config = config.checked(self.stream.state.config(), &defaults, pedantic)?;
        while config.name.is_empty() {
            let name = cx.random_name(GENERATED_NAME_LEN);
            if self.find(&name).is_err() {
                config.name = name;
            }
        }
        let existing = self.find(&config.name).ok();
        if let Some(id) = existing {
            self.stream.state.ensure_cursor(id)?;
            self.stream.with_consumer(cx, id, Consumer::refresh_subscriber);
        }
        let is_bound = existing.is_some_and(|id| self.stream.state.consumers()[id].is_bound());
        let existing_consumers = self
            .stream
            .state
            .consumers()
            .siblings_of(&config, self.stream.state.config().retention == Retention::WorkQueue);
        let id = match (
            config.admit(action, self.stream.state.config(), &defaults, existing_consumers, is_bound)?,
            existing,
        ) {
            (Admission::Unchanged, Some(id)) => id,
            (Admission::Update, Some(id)) => self.update(cx, id, config)?,
            _ => self.add(cx, config)?,
        };
        if existing.is_none() {
            self.stream.state.consumers_mut().revoke_exemption(id);
        }
        let info = self.describe(cx, id)?;
        if info.feature_state.paused {
            self.stream.with_consumer(cx, id, Consumer::announce_pause);
        }
        Ok(info)
    }

    pub(super) fn add(&mut self, cx: &mut Context, config: ConsumerConfig) -> Result<ConsumerId, Wait> {
        let is_latest = config.deliver_policy == DeliverPolicy::LastPerSubject;
        let latest_until = if is_latest { self.stream.state.store().totals().last_seq } else { StreamSeq::NONE };
        let start = self.stage.cursor_start().map_or_else(|| self.start_of(&config), Ok)?;
        let mut consumer = Consumer::new(self.stream.name(), config, cx.time_of_day(), latest_until);
        let cursor = self.stage.build_cursor(self.stream.state.store(), start, latest_until, consumer.filter())?;
        consumer.start_at(cx.clock(), start, cursor, self.stream.state.store().totals().last_seq);
        let id = self.register(cx, consumer);
        self.stream.with_consumer(cx, id, |consumer, cx| consumer.announce(cx, Action::Create));
        Ok(id)
    }

    /// Where a new consumer with this config starts.
    pub(super) fn start_of(&mut self, config: &ConsumerConfig) -> Result<StreamSeq, Wait> {
        let end = self.stream.state.store().totals().last_seq.next();
        let first = self.stream.state.store_mut().first()?.map_or(end, |(first, _)| first);
        Ok(first.max(match config.deliver_policy {
            DeliverPolicy::All | DeliverPolicy::LastPerSubject => first,
            DeliverPolicy::New => end,
            DeliverPolicy::Last => {
                let last = self.stage.last_matching(self.stream.state.store_mut(), &Filter::new(config.filters()))?;
                if last >= first { last } else { end }
            }
            DeliverPolicy::ByStartSequence => StreamSeq(config.opt_start_seq),
            DeliverPolicy::ByStartTime => {
                self.stream.state.store().seq_from_time(config.opt_start_time.unwrap_or_default().0)?
            }
        }))
    }

    /// Puts a new or changed consumer in the table, logs it, and lets it hear from its readers.
    pub(super) fn register(&mut self, cx: &mut Context, consumer: Consumer) -> ConsumerId {
        if self.find(consumer.name()).is_err() {
            self.stream.subscriptions.set_for_consumer(&*cx.host, &self.stream.state.config().name, &consumer, true);
            self.listing.consumers().insert(consumer.name().into());
        }
        let id = self.stream.state.put_consumer(consumer);
        self.stream.with_consumer(cx, id, Consumer::handle_registered);
        id
    }

    pub(super) fn update(
        &mut self,
        cx: &mut Context,
        id: ConsumerId,
        config: ConsumerConfig,
    ) -> Result<ConsumerId, Wait> {
        let old = &self.stream.state.consumers()[id];
        let mut new = old.successor(self.stream.name(), config);
        let (change, next) = (old.change_to(&new), old.progress().delivered.seq.next());
        let cursor = change
            .needs_cursor()
            .then(|| self.stage.build_cursor(self.stream.state.store(), next, new.latest_until(), new.filter()))
            .transpose()?;
        if change.has_new_filter {
            self.owe_sweep(id);
        }
        let old = &mut self.stream.state.consumers_mut()[id];
        if change.has_new_deliver_subject {
            self.stream.subscriptions.set_watch(&*cx.host, old.config(), false);
            self.stream.subscriptions.set_watch(&*cx.host, new.config(), true);
        }
        new.take_over(old, cursor);
        self.register(cx, new);
        self.stream.with_consumer(cx, id, |consumer, cx| consumer.handle_update(cx, change));
        Ok(id)
    }

    pub fn delete(&mut self, cx: &mut Context, id: ConsumerId) {
        let sweep = self.plan_sweep(id);
        let consumer = self.stream.state.delete_consumer(id, sweep);
        self.unregister(cx, consumer);
    }

    /// Ends all consumers of a stream that has no files any more.
    pub fn end_all(&mut self, cx: &mut Context) {
        for consumer in self.stream.state.take_consumers() {
            self.unregister(cx, consumer);
        }
    }

    /// Has an interest stream look again at the messages that this consumer needs now. Returns the sweep to log.
    fn plan_sweep(&mut self, id: ConsumerId) -> Option<OwedSweep> {
        let is_interest = self.stream.state.config().retention == Retention::Interest;
        let sweep = OwedSweep::of_consumer(&self.stream.state.consumers()[id]).filter(|_| is_interest)?;
        self.cleanup.add_sweep(&sweep);
        Some(sweep)
    }

    /// Call it before a change that may leave the consumer needing fewer messages.
    fn owe_sweep(&mut self, id: ConsumerId) {
        if let Some(sweep) = self.plan_sweep(id) {
            self.stream.state.owe_sweep(sweep);
        }
    }

    /// Ends the subscriptions of a consumer that has left the table, and tells its readers that it has gone.
    fn unregister(&mut self, cx: &mut Context, consumer: Consumer) {
        self.stream.subscriptions.set_for_consumer(&*cx.host, &self.stream.state.config().name, &consumer, false);
        self.listing.consumers().remove(consumer.name());
        consumer.handle_deletion(&mut self.stream.lend_to_consumers(cx).1);
    }

    pub fn control(
        &mut self,
        cx: &mut Context,
        response_type: &str,
        name: &str,
        control: Control,
    ) -> Result<Answer, CommandError> {
        let id = self.find(name)?;
        Ok(match control {
            Control::Pause { until } => Answer::new(response_type, &self.pause(cx, id, until)),
            Control::Unpin { group } => {
                self.stream.with_consumer(cx, id, |consumer, cx| consumer.unpin(cx, &group))?;
                Answer::new(response_type, &Unpinned {})
            }
            Control::Reset { seq } => Answer::new(response_type, &self.reset(cx, id, seq)?),
        })
    }

    fn pause(&mut self, cx: &mut Context, id: ConsumerId, until: Option<GivenTime>) -> Paused {
        if self.stream.with_consumer(cx, id, |consumer, cx| consumer.set_pause(cx, until)) {
            self.stream.state.log_consumer(id);
            self.stream.with_consumer(cx, id, Consumer::announce_pause);
        }
        let pause_remaining = self.stream.state.consumers()[id].config().pause_remaining(cx.time_of_day());
        Paused { paused: pause_remaining.is_positive(), pause_until: until.unwrap_or_default(), pause_remaining }
    }

    /// Without `seq`, the consumer goes back to its ack floor.
    fn reset(&mut self, cx: &mut Context, id: ConsumerId, seq: Option<u64>) -> Result<WasReset, CommandError> {
        let start = match (self.stage.cursor_start(), seq) {
            (Some(start), _) => start,
            (_, Some(seq)) => {
                let config = self.stream.state.consumers()[id].config();
                let by_time =
                    config.opt_start_time.map(|time| self.stream.state.store().seq_from_time(time.0)).transpose()?;
                config.check_reset(seq, by_time.unwrap_or_default().0)?;
                StreamSeq(seq)
            }
            (_, None) => {
                self.stream.state.ensure_cursor(id)?;
                let (consumers, store, _) = self.stream.state.split_consumers();
                consumers[id].ack_floor(store)?.next()
            }
        };
        let consumer = &self.stream.state.consumers()[id];
        let (filter, latest_until) = (Filter::new(consumer.config().filters()), consumer.latest_until());
        let cursor = self.stage.build_cursor(self.stream.state.store(), start, latest_until, &filter)?;
        self.owe_sweep(id);
        self.stream.with_consumer(cx, id, |consumer, cx| consumer.reset(cx, start, cursor));
        self.stream.state.log_consumer(id);
        Ok(WasReset { info: self.describe(cx, id)?, reset_seq: start.0 })
    }

    pub fn describe(&mut self, cx: &mut Context, id: ConsumerId) -> Result<ConsumerInfo, Wait> {
        self.stream.state.ensure_cursor(id)?;
        self.stream.with_consumer(cx, id, Consumer::describe)
    }

    pub fn list(&mut self, cx: &mut Context, offset: usize) -> Result<Consumers<ConsumerInfo>, Wait> {
        let page = Page::new(self.stream.state.consumers().listed_len(), offset, INFOS_MAX);
        let ids = self.stream.state.consumers().page(page);
        ids.iter().try_for_each(|&id| self.stream.state.ensure_cursor(id))?;
        let consumers = ids.into_iter().map(|id| self.describe(cx, id)).collect::<Result<_, _>>()?;
        Ok(Consumers { page, consumers })
    }
}
