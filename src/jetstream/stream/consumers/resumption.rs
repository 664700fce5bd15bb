//! Gives a consumer a cursor, after a restart or a change. The stream takes no command meanwhile.

use crate::base::ids::StreamSeq;
use crate::jetstream::consumer::{Consumer, ConsumerId};
use crate::jetstream::stream::Stream;
use crate::store::{Survey, Wait, cost};

pub struct Resumption {
    id: ConsumerId,
    /// How far its unsettled messages and dead letters have been checked.
    checked_until: StreamSeq,
    /// Where the count of its held messages goes on, unless that is done.
    recount_from: Option<StreamSeq>,
    survey: Survey,
}

impl Stream {
    /// Gives a consumer its cursor, if it has none since a restart.
    #[inline]
    pub(super) fn ensure_cursor(&mut self, id: ConsumerId) -> Result<(), Wait> {
        let consumer = &mut self.consumers[id];
        if consumer.cursor.is_some() {
            return Ok(());
        }
        let survey = Survey::new(consumer.progress.delivered.seq.next(), consumer.latest_until);
        consumer.begin_recount();
        let (checked_until, recount_from) = (StreamSeq::NONE, Some(StreamSeq::NONE));
        self.resuming = Some(Box::new(Resumption { id, checked_until, recount_from, survey }));
        self.resume_consumer()
    }

    /// Does the same, and also replaces a cursor that would have to scan far for few messages.
    #[inline]
    pub(super) fn ensure_quick_cursor(&mut self, id: ConsumerId) -> Result<(), Wait> {
        self.ensure_cursor(id)?;
        let Consumer { cursor, filter, .. } = &self.consumers[id];
        let Some(cursor) = cursor.as_ref().filter(|cursor| self.store.should_list(cursor, filter)) else {
            return Ok(());
        };
        let survey = Survey::to_list(cursor);
        self.resuming = Some(Box::new(Resumption { id, checked_until: StreamSeq::MAX, recount_from: None, survey }));
        self.resume_consumer()
    }

    /// A removal reaches the log before the progress that it changed, so an unsettled or owed message may be gone.
    #[cold]
    pub(in crate::jetstream::stream) fn resume_consumer(&mut self) -> Result<(), Wait> {
        let Some(Resumption { id, checked_until, recount_from, survey }) = self.resuming.as_deref_mut() else {
            return Ok(());
        };
        while let Some(seq) = self.consumers[*id].progress.first_open_from(checked_until.next()) {
            self.store.spend(cost::BLOCK)?;
            let subject = self.store.find(seq)?.map(|found| self.store.subject(found.entry.subject));
            *checked_until = seq;
            let Consumer { progress, filter, .. } = &mut self.consumers[*id];
            let Some(subject) = subject else {
                progress.forget(seq);
                continue;
            };
            let is_pending = progress.pending().get(seq).is_some();
            if let Some(lanes) = progress.lanes.as_mut().filter(|_| is_pending) {
                lanes.add_pending(subject, seq);
            }
            if !filter.matches(subject) {
                self.consumers.add_stray(*id, seq);
            }
        }
        let consumer = &mut self.consumers[*id];
        if let Some((lanes, next)) = consumer.progress.lanes.as_mut().zip(recount_from.as_mut()) {
            lanes.recount(&self.store, next, consumer.progress.delivered.seq)?;
        }
        *recount_from = None;
        consumer.cursor = Some(self.store.survey(survey, &consumer.filter)?);
        self.resuming = None;
        self.consumers.wake_stalled();
        Ok(())
    }
}
