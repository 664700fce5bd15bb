//! Pauses, unpins and resets a consumer.

use crate::base::ids::StreamSeq;
use crate::base::time::Nanos;
use crate::jetstream::api::advisory::Advisory;
use crate::jetstream::api::consumer::control::{Control, Paused, Unpinned, WasReset};
use crate::jetstream::api::{ApiError, GivenTime};
use crate::jetstream::consumer::{ConsumerId, Replay};
use crate::jetstream::context::{Answer, Context};
use crate::jetstream::stream::ingest::publish::{Halt, refuse_if};
use crate::jetstream::stream::retention::sweep::Sweep;
use crate::jetstream::stream::{Stage, Stream};
use crate::store::Filter;

impl Stream {
    pub(in crate::jetstream::stream) fn control_consumer(
        &mut self,
        cx: &mut Context,
        kind: &str,
        name: &str,
        control: Control,
    ) -> Result<Answer, Halt> {
        let id = self.find_consumer(name)?;
        Ok(match control {
            Control::Pause { until } => Answer::new(kind, &self.pause(cx, id, until)),
            Control::Unpin { group } => {
                let is_known = self.consumers[id].config.priority_groups.contains(&group);
                refuse_if(!is_known, ApiError::no_such_priority_group)?;
                self.unpin(cx, id, &group, "admin");
                Answer::new(kind, &Unpinned {})
            }
            Control::Reset { seq } => Answer::new(kind, &self.reset(cx, id, seq)?),
        })
    }

    fn pause(&mut self, cx: &mut Context, id: ConsumerId, until: Option<GivenTime>) -> Paused {
        let [old, new] = [self.consumers[id].config.pause_until, until].map(|time| time.map(|it| it.to_string()));
        if old != new {
            self.consumers[id].pause(cx.clock(), until);
            self.log_consumer(id);
            self.advise_of_pause(cx, id);
            self.consumers.reschedule(id);
            self.consumers.wake(id);
        }
        let pause_remaining = self.consumers[id].config.pause_remaining(cx.time_of_day());
        Paused { paused: pause_remaining.is_positive(), pause_until: until.unwrap_or_default(), pause_remaining }
    }

    pub(super) fn advise_of_pause(&mut self, cx: &mut Context, id: ConsumerId) {
        let config = &self.consumers[id].config;
        let advisory = Advisory::Pause {
            stream: &self.config.name,
            consumer: &config.name,
            paused: config.pause_remaining(cx.time_of_day()) > Nanos::ZERO,
            pause_until: config.pause_until.unwrap_or_default(),
        };
        cx.advise(&mut self.outbox, self.store.required(), &advisory);
    }

    fn reset(&mut self, cx: &mut Context, id: ConsumerId, seq: Option<u64>) -> Result<WasReset, Halt> {
        let start = match (&self.stage, seq) {
            (Stage::Surveying(start, _), _) => *start,
            (_, Some(seq)) => {
                let config = &self.consumers[id].config;
                let by_time = config.opt_start_time.map(|time| self.store.seq_from_time(time.0)).transpose()?;
                config.check_reset(seq, by_time.unwrap_or_default().0)?;
                StreamSeq(seq)
            }
            (_, None) => {
                self.ensure_cursor(id)?;
                let progress = &mut self.consumers[id].progress;
                progress.tighten_floor(&self.store)?;
                progress.floor.seq.next()
            }
        };
        let consumer = &self.consumers[id];
        let (filter, latest_until) = (Filter::new(consumer.config.filters()), consumer.latest_until);
        let cursor = self.survey(start, latest_until, &filter)?;
        self.owe_sweep(Sweep::of_consumer(&self.consumers[id]));
        let consumer = &mut self.consumers[id];
        consumer.progress.restart_at(start);
        consumer.begin_recount();
        consumer.cursor = Some(cursor);
        consumer.replay.iter_mut().for_each(|replay| *replay = Replay::new(replay.until));
        self.log_consumer(id);
        self.consumers.wake(id);
        Ok(WasReset { info: self.describe_consumer(cx, id)?, reset_seq: start.0 })
    }
}
