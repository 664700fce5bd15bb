//! Creates, updates, describes and deletes a stream's consumers.

mod acks;
mod control;
mod dead_letters;
mod delivery;
mod priority;
mod pulls;
pub mod resumption;
mod timers;

use super::ingest::publish::Halt;
use super::retention::sweep::Sweep;
use super::{Stage, Stream, notes};
use crate::base::ids::StreamSeq;
use crate::jetstream::api::advisory::{Action, Advisory};
use crate::jetstream::api::message::status;
use crate::jetstream::api::response::{ConsumerInfo, Consumers, INFOS_MAX, Page};
use crate::jetstream::api::{
    Admission, ApiError, ConsumerAction, ConsumerConfig, ConsumerDefaults, DeliverPolicy, Retention,
};
use crate::jetstream::consumer::{Consumer, ConsumerId, Progress};
use crate::jetstream::context::Context;
use crate::store::{Condition, Cursor, Filter, Survey, Wait};

const DESCRIPTIONS_PER_STEP_MAX: usize = 32;

impl Stream {
    pub(super) fn find_consumer(&self, name: &str) -> Result<ConsumerId, ApiError> {
        self.consumers.find(name.as_bytes()).ok_or_else(ApiError::consumer_not_found)
    }

    pub(super) fn create_consumer(
        &mut self,
        cx: &mut Context,
        mut config: ConsumerConfig,
        action: ConsumerAction,
        pedantic: bool,
    ) -> Result<ConsumerInfo, Halt> {
        let defaults = self.js_account.terms().consumers;
        if let Ok(id) = self.find_consumer(&config.name) {
            config.pause_until = self.consumers[id].config.pause_until;
        }
        let mut config = config.checked(&self.config, &defaults, pedantic)?;
        while config.name.is_empty() {
            config.name = Some(cx.random_name(8)).filter(|name| self.find_consumer(name).is_err()).unwrap_or_default();
        }
        let namesake = self.find_consumer(&config.name).ok();
        if let Some(id) = namesake {
            self.ensure_cursor(id)?;
            self.update_binding(cx, id);
        }
        let is_bound = namesake.is_some_and(|id| self.consumers[id].push.is_bound());
        let id = match (self.admit_consumer(&config, action, &defaults, is_bound)?, namesake) {
            (Admission::Unchanged, Some(id)) => id,
            (Admission::Update, Some(id)) => self.update_consumer(cx, id, config)?,
            _ => self.add_consumer(cx, config)?,
        };
        if namesake.is_none() {
            self.consumers.revoke_exemption(id);
        }
        let info = self.describe_consumer(cx, id)?;
        if info.standing.paused {
            self.advise_of_pause(cx, id);
        }
        Ok(info)
    }

    fn admit_consumer(
        &self,
        config: &ConsumerConfig,
        action: ConsumerAction,
        defaults: &ConsumerDefaults,
        is_bound: bool,
    ) -> Result<Admission, ApiError> {
        let siblings = self.consumers.siblings_of(config, self.config.retention == Retention::WorkQueue);
        config.admit(action, &self.config, defaults, siblings, is_bound)
    }

    pub(super) fn add_consumer(&mut self, cx: &mut Context, config: ConsumerConfig) -> Result<ConsumerId, Wait> {
        let is_latest = config.deliver_policy == DeliverPolicy::LastPerSubject;
        let latest_until = if is_latest { self.store.totals().last_seq } else { StreamSeq::NONE };
        let mut consumer = Consumer::new(&self.config.name, config, cx.time_of_day(), latest_until);
        let start = match self.stage {
            Stage::Surveying(start, _) => start,
            _ => self.start_of(&consumer)?,
        };
        let cursor = self.survey(start, latest_until, &consumer.filter)?;
        consumer.progress = Progress::starting_at(cursor.first_listed().filter(|_| is_latest).unwrap_or(start));
        consumer.cursor = Some(cursor);
        consumer.begin_recount();
        consumer.start(cx.clock(), self.store.totals().last_seq);
        let id = self.enrol(cx, consumer);
        let (stream, consumer) = (self.config.name.clone(), self.consumers[id].config.name.clone());
        if !self.consumers[id].config.direct {
            self.advise(cx, &Advisory::Consumer { stream: &stream, consumer: &consumer, action: Action::Create });
        }
        Ok(id)
    }

    pub(super) fn start_of(&mut self, Consumer { config, filter, .. }: &Consumer) -> Result<StreamSeq, Wait> {
        let end = self.store.totals().last_seq.next();
        let first = self.store.first()?.map_or(end, |(first, _)| first);
        Ok(first.max(match config.deliver_policy {
            DeliverPolicy::All | DeliverPolicy::LastPerSubject => first,
            DeliverPolicy::New => end,
            DeliverPolicy::Last => Some(self.last_matching(filter)?).filter(|&last| last >= first).unwrap_or(end),
            DeliverPolicy::ByStartSequence => StreamSeq(config.opt_start_seq),
            DeliverPolicy::ByStartTime => self.store.seq_from_time(config.opt_start_time.unwrap_or_default().0)?,
        }))
    }

    /// Makes a cursor, as the stage of the current command.
    pub(super) fn survey(&mut self, from: StreamSeq, latest_until: StreamSeq, filter: &Filter) -> Result<Cursor, Wait> {
        if !matches!(self.stage, Stage::Surveying(..)) {
            self.stage = Stage::Surveying(from, Box::new(Survey::new(from, latest_until)));
        }
        let Stage::Surveying(_, survey) = &mut self.stage else { unreachable!("it was just set") };
        self.store.survey(survey, filter)
    }

    /// Logs a new or changed consumer, and lets it hear from its readers.
    pub(super) fn enrol(&mut self, cx: &mut Context, mut consumer: Consumer) -> ConsumerId {
        consumer.active_at = cx.now;
        let id = match self.find_consumer(&consumer.config.name) {
            Ok(id) => {
                self.consumers.replace(id, consumer);
                id
            }
            Err(_) => {
                self.subscriptions.listen_for(&*cx.host, &self.config.name, &consumer, true);
                self.listing.consumers().insert(consumer.config.name.clone());
                self.consumers.insert(consumer)
            }
        };
        self.log_consumer(id);
        self.update_binding(cx, id);
        id
    }

    pub(super) fn log_consumer(&mut self, id: ConsumerId) {
        let consumer = &mut self.consumers[id];
        if !consumer.config.mem_storage {
            self.store.note(|note| notes::write_consumer(note, consumer));
            self.store.require();
        }
        consumer.progress.mark_logged();
    }

    pub(super) fn update_consumer(
        &mut self,
        cx: &mut Context,
        id: ConsumerId,
        config: ConsumerConfig,
    ) -> Result<ConsumerId, Wait> {
        let old = &self.consumers[id];
        let mut new = Consumer::new(&self.config.name, config, old.created, old.latest_until);
        let is_refiltered = old.filter.patterns() != new.filter.patterns();
        let has_open = old.progress.first_open_from(StreamSeq::NONE).is_some();
        let needs_recount = is_refiltered && (has_open || old.progress.lanes.is_some())
            || old.config.max_ack_pending_per_subject() != new.config.max_ack_pending_per_subject();
        if is_refiltered && !needs_recount {
            new.cursor = Some(self.survey(old.progress.delivered.seq.next(), new.latest_until, &new.filter)?);
        }
        if is_refiltered {
            self.owe_sweep(Sweep::of_consumer(&self.consumers[id]));
        }
        let old = &mut self.consumers[id];
        let has_moved = old.config.deliver_subject != new.config.deliver_subject;
        if has_moved {
            self.subscriptions.watch(&*cx.host, &old.config, false);
            self.subscriptions.watch(&*cx.host, &new.config, true);
        }
        new.take_over(old);
        // If the answer has to wait for the recount, the request is tried again and finds nothing left to change.
        new.cursor.take_if(|_| needs_recount);
        let id = self.enrol(cx, new);
        let pending = self.consumers[id].progress.pending().iter_from(StreamSeq::NONE);
        // What went to the old subject will not be acknowledged, and what is due may have had its last delivery.
        let due: Vec<_> = pending.filter(|unacked| has_moved || unacked.is_due()).map(|unacked| unacked.seq).collect();
        due.into_iter().for_each(|seq| self.make_due(cx, id, seq));
        self.consumers.wake(id);
        Ok(id)
    }

    pub(super) fn delete_consumer(&mut self, cx: &mut Context, id: ConsumerId) {
        let consumer = self.consumers.remove(id);
        self.owe_sweep(Sweep::of_consumer(&consumer));
        if !consumer.config.mem_storage {
            self.store.note(|note| notes::write_deletion(note, &consumer));
            self.store.require();
        }
        self.dismiss(cx, &consumer);
    }

    /// Tells those who wait on a consumer, or watch for it, that it has gone.
    pub(super) fn dismiss(&mut self, cx: &mut Context, consumer: &Consumer) {
        let stream = self.config.name.clone();
        self.subscriptions.listen_for(&*cx.host, &self.config.name, consumer, false);
        self.listing.consumers().remove(&consumer.config.name);
        consumer.pulls.iter().for_each(|pull| self.send_status(cx, &pull.inbox, status::CONSUMER_DELETED));
        self.dismiss_feed(cx, consumer);
        if consumer.config.direct {
            return;
        }
        self.advise(
            cx,
            &Advisory::Consumer { stream: &stream, consumer: &consumer.config.name, action: Action::Delete },
        );
    }

    pub(super) fn describe_consumer(&mut self, cx: &mut Context, id: ConsumerId) -> Result<ConsumerInfo, Wait> {
        self.ensure_cursor(id)?;
        self.consumers[id].progress.tighten_floor(&self.store)?;
        self.prune_pulls(cx, id);
        self.update_binding(cx, id);
        Ok(self.consumers[id].info(&self.config.name, cx.time_of_day()))
    }

    pub(super) fn list_consumers(&mut self, cx: &mut Context, offset: usize) -> Result<Consumers<ConsumerInfo>, Wait> {
        let page = Page::new(self.consumers.listed_len(), offset, INFOS_MAX);
        let ids = self.consumers.page(page);
        ids.iter().try_for_each(|&id| self.ensure_cursor(id))?;
        Ok(Consumers {
            page,
            consumers: ids.into_iter().map(|id| self.describe_consumer(cx, id)).collect::<Result<_, _>>()?,
        })
    }

    /// Adds a few consumers to those `found`, in the order of their names. Returns whether there are no more.
    pub fn describe_more_consumers(&mut self, cx: &mut Context, found: &mut Vec<ConsumerInfo>, may_wait: bool) -> bool {
        self.store.refuel();
        for _ in 0..DESCRIPTIONS_PER_STEP_MAX {
            let last = found.last().map_or("", |last| &last.name);
            let Some(id) = self.consumers.listed_after(last.as_bytes()).next() else { return true };
            let needs_cursor = self.consumers[id].cursor.is_none() && *self.store.condition() == Condition::Ready;
            if needs_cursor
                && may_wait
                && (self.is_midway() || self.catch_up(cx).and_then(|()| self.ensure_cursor(id)).is_err())
            {
                return false;
            }
            found.push(self.consumers[id].info(&self.config.name, cx.time_of_day()));
        }
        false
    }
}
