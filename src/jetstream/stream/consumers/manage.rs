//! Creates, updates, controls, describes and deletes a stream's consumers, and logs each change.

use crate::base::ids::StreamSeq;
use crate::jetstream::api::advisory::Action;
use crate::jetstream::api::consumer::control::{Control, Paused, Unpinned, WasReset};
use crate::jetstream::api::response::{ConsumerInfo, Consumers, INFOS_MAX, Page};
use crate::jetstream::api::{Admission, ConsumerAction, ConsumerConfig, DeliverPolicy, GivenTime, Retention};
use crate::jetstream::consumer::{Consumer, ConsumerId};
use crate::jetstream::context::{Answer, Context};
use crate::jetstream::stream::Stream;
use crate::jetstream::stream::error::CommandError;
use crate::jetstream::stream::state::OwedSweep;
use crate::store::{Condition, Filter, Wait};

const DESCRIPTIONS_PER_STEP_MAX: usize = 32;
const GENERATED_NAME_LEN: usize = 8;

impl Stream {
    /// Serves a client's request to create a consumer, which may update one that exists or find nothing to change.
    pub(in crate::jetstream::stream) fn create_consumer(
        &mut self,
        cx: &mut Context,
        mut config: ConsumerConfig,
        action: ConsumerAction,
        pedantic: bool,
    ) -> Result<ConsumerInfo, CommandError> {
        let defaults = self.js_account.effective_limits().consumers;
        if let Ok(id) = self.find_consumer(&config.name) {
            config.pause_until = self.state.consumers()[id].config().pause_until;
        }
        let mut config = config.checked(self.state.config(), &defaults, pedantic)?;
        while config.name.is_empty() {
            let name = cx.random_name(GENERATED_NAME_LEN);
            if self.find_consumer(&name).is_err() {
                config.name = name;
            }
        }
        let existing = self.find_consumer(&config.name).ok();
        if let Some(id) = existing {
            self.state.ensure_cursor(id)?;
            self.with_consumer(cx, id, Consumer::refresh_subscriber);
        }
        let is_bound = existing.is_some_and(|id| self.state.consumers()[id].is_bound());
        let existing_consumers =
            self.state.consumers().siblings_of(&config, self.state.config().retention == Retention::WorkQueue);
        let id = match (config.admit(action, self.state.config(), &defaults, existing_consumers, is_bound)?, existing) {
            (Admission::Unchanged, Some(id)) => id,
            (Admission::Update, Some(id)) => self.update_consumer(cx, id, config)?,
            _ => self.add_consumer(cx, config)?,
        };
        if existing.is_none() {
            self.state.consumers_mut().revoke_exemption(id);
        }
        let info = self.describe_consumer(cx, id)?;
        if info.feature_state.paused {
            self.with_consumer(cx, id, Consumer::announce_pause);
        }
        Ok(info)
    }

    pub(in crate::jetstream::stream) fn add_consumer(
        &mut self,
        cx: &mut Context,
        config: ConsumerConfig,
    ) -> Result<ConsumerId, Wait> {
        let is_latest = config.deliver_policy == DeliverPolicy::LastPerSubject;
        let latest_until = if is_latest { self.state.store().totals().last_seq } else { StreamSeq::NONE };
        let start = self.stage.cursor_start().map_or_else(|| self.start_of(&config), Ok)?;
        let mut consumer = Consumer::new(&self.state.config().name, config, cx.time_of_day(), latest_until);
        let cursor = self.stage.build_cursor(self.state.store(), start, latest_until, consumer.filter())?;
        consumer.start_at(cx.clock(), start, cursor, self.state.store().totals().last_seq);
        let id = self.register_consumer(cx, consumer);
        self.with_consumer(cx, id, |consumer, cx| consumer.announce(cx, Action::Create));
        Ok(id)
    }

    /// Where a new consumer with this config starts.
    pub(in crate::jetstream::stream) fn start_of(&mut self, config: &ConsumerConfig) -> Result<StreamSeq, Wait> {
        let end = self.state.store().totals().last_seq.next();
        let first = self.state.store_mut().first()?.map_or(end, |(first, _)| first);
        Ok(first.max(match config.deliver_policy {
            DeliverPolicy::All | DeliverPolicy::LastPerSubject => first,
            DeliverPolicy::New => end,
            DeliverPolicy::Last => {
                let last = self.stage.last_matching(self.state.store_mut(), &Filter::new(config.filters()))?;
                if last >= first { last } else { end }
            }
            DeliverPolicy::ByStartSequence => StreamSeq(config.opt_start_seq),
            DeliverPolicy::ByStartTime => {
                self.state.store().seq_from_time(config.opt_start_time.unwrap_or_default().0)?
            }
        }))
    }

    /// Puts a new or changed consumer in the table, logs it, and lets it hear from its readers.
    pub(in crate::jetstream::stream) fn register_consumer(
        &mut self,
        cx: &mut Context,
        consumer: Consumer,
    ) -> ConsumerId {
        let id = match self.find_consumer(consumer.name()) {
            Ok(id) => {
                self.state.consumers_mut().replace(id, consumer);
                id
            }
            Err(_) => {
                self.subscriptions.set_for_consumer(&*cx.host, &self.state.config().name, &consumer, true);
                self.summaries.listing().consumers().insert(consumer.name().into());
                self.state.consumers_mut().insert(consumer)
            }
        };
        self.state.log_consumer(id);
        self.with_consumer(cx, id, Consumer::handle_registered);
        id
    }

    pub(in crate::jetstream::stream) fn update_consumer(
        &mut self,
        cx: &mut Context,
        id: ConsumerId,
        config: ConsumerConfig,
    ) -> Result<ConsumerId, Wait> {
        let old = &self.state.consumers()[id];
        let mut new = old.successor(&self.state.config().name, config);
        let (change, next) = (old.change_to(&new), old.progress().delivered.seq.next());
        let cursor = change
            .needs_cursor()
            .then(|| self.stage.build_cursor(self.state.store(), next, new.latest_until(), new.filter()))
            .transpose()?;
        if change.has_new_filter {
            self.owe_sweep(OwedSweep::of_consumer(&self.state.consumers()[id]));
        }
        let old = &mut self.state.consumers_mut()[id];
        if change.has_new_deliver_subject {
            self.subscriptions.set_watch(&*cx.host, old.config(), false);
            self.subscriptions.set_watch(&*cx.host, new.config(), true);
        }
        new.take_over(old, cursor);
        self.register_consumer(cx, new);
        self.with_consumer(cx, id, |consumer, cx| consumer.handle_update(cx, change));
        Ok(id)
    }

    pub(in crate::jetstream::stream) fn delete_consumer(&mut self, cx: &mut Context, id: ConsumerId) {
        let consumer = self.state.consumers_mut().remove(id);
        self.owe_sweep(OwedSweep::of_consumer(&consumer));
        self.state.log_deletion(&consumer);
        self.unregister_consumer(cx, consumer);
    }

    /// Ends the subscriptions of a consumer that has left the table, and tells its readers that it has gone.
    pub(in crate::jetstream::stream) fn unregister_consumer(&mut self, cx: &mut Context, consumer: Consumer) {
        self.subscriptions.set_for_consumer(&*cx.host, &self.state.config().name, &consumer, false);
        self.summaries.listing().consumers().remove(consumer.name());
        consumer.handle_deletion(&mut self.lend_to_consumers(cx).1);
    }

    pub(in crate::jetstream::stream) fn control_consumer(
        &mut self,
        cx: &mut Context,
        response_type: &str,
        name: &str,
        control: Control,
    ) -> Result<Answer, CommandError> {
        let id = self.find_consumer(name)?;
        Ok(match control {
            Control::Pause { until } => Answer::new(response_type, &self.pause_consumer(cx, id, until)),
            Control::Unpin { group } => {
                self.with_consumer(cx, id, |consumer, cx| consumer.unpin(cx, &group))?;
                Answer::new(response_type, &Unpinned {})
            }
            Control::Reset { seq } => Answer::new(response_type, &self.reset_consumer(cx, id, seq)?),
        })
    }

    fn pause_consumer(&mut self, cx: &mut Context, id: ConsumerId, until: Option<GivenTime>) -> Paused {
        if self.with_consumer(cx, id, |consumer, cx| consumer.set_pause(cx, until)) {
            self.state.log_consumer(id);
            self.with_consumer(cx, id, Consumer::announce_pause);
        }
        let pause_remaining = self.state.consumers()[id].config().pause_remaining(cx.time_of_day());
        Paused { paused: pause_remaining.is_positive(), pause_until: until.unwrap_or_default(), pause_remaining }
    }

    /// Without `seq`, the consumer goes back to its ack floor.
    fn reset_consumer(&mut self, cx: &mut Context, id: ConsumerId, seq: Option<u64>) -> Result<WasReset, CommandError> {
        let start = match (self.stage.cursor_start(), seq) {
            (Some(start), _) => start,
            (_, Some(seq)) => {
                let config = self.state.consumers()[id].config();
                let by_time = config.opt_start_time.map(|time| self.state.store().seq_from_time(time.0)).transpose()?;
                config.check_reset(seq, by_time.unwrap_or_default().0)?;
                StreamSeq(seq)
            }
            (_, None) => {
                self.state.ensure_cursor(id)?;
                let (consumers, store, _) = self.state.split_consumers();
                consumers[id].ack_floor(store)?.next()
            }
        };
        let consumer = &self.state.consumers()[id];
        let (filter, latest_until) = (Filter::new(consumer.config().filters()), consumer.latest_until());
        let cursor = self.stage.build_cursor(self.state.store(), start, latest_until, &filter)?;
        self.owe_sweep(OwedSweep::of_consumer(&self.state.consumers()[id]));
        self.with_consumer(cx, id, |consumer, cx| consumer.reset(cx, start, cursor));
        self.state.log_consumer(id);
        Ok(WasReset { info: self.describe_consumer(cx, id)?, reset_seq: start.0 })
    }

    pub(in crate::jetstream::stream) fn describe_consumer(
        &mut self,
        cx: &mut Context,
        id: ConsumerId,
    ) -> Result<ConsumerInfo, Wait> {
        self.state.ensure_cursor(id)?;
        self.with_consumer(cx, id, Consumer::describe)
    }

    pub(in crate::jetstream::stream) fn list_consumers(
        &mut self,
        cx: &mut Context,
        offset: usize,
    ) -> Result<Consumers<ConsumerInfo>, Wait> {
        let page = Page::new(self.state.consumers().listed_len(), offset, INFOS_MAX);
        let ids = self.state.consumers().page(page);
        ids.iter().try_for_each(|&id| self.state.ensure_cursor(id))?;
        let consumers = ids.into_iter().map(|id| self.describe_consumer(cx, id)).collect::<Result<_, _>>()?;
        Ok(Consumers { page, consumers })
    }

    /// Adds a few consumers to those `found`, in the order of their names. Returns whether there are no more.
    pub fn describe_more_consumers(&mut self, cx: &mut Context, found: &mut Vec<ConsumerInfo>, may_wait: bool) -> bool {
        self.state.store().refuel();
        for _ in 0..DESCRIPTIONS_PER_STEP_MAX {
            let last = found.last().map_or("", |last| &last.name);
            let Some(id) = self.state.consumers().listed_after(last.as_bytes()).next() else { return true };
            let needs_cursor =
                !self.state.consumers()[id].has_cursor() && *self.state.store().condition() == Condition::Ready;
            if needs_cursor
                && may_wait
                && (self.is_midway() || self.catch_up(cx).and_then(|()| self.state.ensure_cursor(id)).is_err())
            {
                return false;
            }
            found.push(self.state.consumers()[id].info(&self.state.config().name, cx.time_of_day()));
        }
        false
    }
}
