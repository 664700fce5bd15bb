//! Ends a stream: first its files go, then the catalog frees its name, and only then does anybody get an answer.

use super::{DELETED, parse};
use crate::jetstream::address::CommandKind;
use crate::jetstream::api::advisory::{Action, Advisory};
use crate::jetstream::api::{ApiError, Body, Request};
use crate::jetstream::context::{Answer, Context};
use crate::jetstream::host::Host;
use crate::jetstream::stream::{Role, Stage, Stream};
use crate::store::{Condition, Wait};

impl Stream {
    /// The request stays at the head of the inbox until `finish_leaving` answers it.
    pub(super) fn begin_deletion(&mut self, cx: &mut Context) -> Wait {
        // Earlier commands get their answers first.
        self.state.store_mut().require();
        if *self.state.store().condition() == Condition::Ready
            && self.state.store().is_writing()
            && self.state.store().required() > self.state.store().committed()
        {
            return Wait;
        }
        self.stage = Stage::Start;
        self.state.store_mut().destroy();
        self.release_subjects(&*cx.host);
        self.role = Role::Deleting;
        Wait
    }

    /// Unsubscribes from the subjects of the config, unless a deletion has done so.
    pub(in crate::jetstream::stream) fn release_subjects(&self, host: &dyn Host) {
        if self.role.captures_subjects() {
            self.subscriptions.listen(host, Some(self.state.config()), None);
        }
    }

    /// Takes a stream that has no files any more, or never had, out of the broker.
    pub(in crate::jetstream::stream) fn unregister(&mut self, cx: &mut Context) {
        if !self.role.is_restoring() {
            self.shut_down(cx);
        }
        let restore = self.role.take_restore();
        self.role = Role::Leaving { removal: cx.host.propose_removal(self.address), restore };
        self.finish_leaving(cx);
    }

    /// Ends the stream's subscriptions, its sourcing and its consumers.
    fn shut_down(&mut self, cx: &mut Context) {
        self.outbox.abandon(&mut cx.outputs, &self.refusal(&ApiError::stream_not_found()));
        self.release_subjects(&*cx.host);
        self.end_sourcing(cx);
        self.subscriptions.close(&*cx.host, "");
        self.consumer_manager().end_all(cx);
        if self.creation_failure().is_none() {
            self.advise(cx, &Advisory::Stream { stream: &self.state.config().name.clone(), action: Action::Delete });
        }
        self.outbox.release(&mut cx.outputs, self.state.store().required());
    }

    fn creation_failure(&self) -> Option<ApiError> {
        let Condition::NotCreated(cause) = self.state.store().condition() else { return None };
        Some(ApiError::stream_create_failed(format_args!("cannot store it: {cause}")))
    }

    /// Answers everybody who waits, if the catalog has removed the stream by now.
    pub fn finish_leaving(&mut self, cx: &mut Context) {
        let Role::Leaving { removal, restore } = &mut self.role else { return };
        if removal.outcome().is_none() {
            self.retry_soon(cx);
            return;
        }
        match restore.take() {
            Some(restore) => self.report_failed_restore(cx, restore),
            None => self.answer_inbox(cx),
        }
        self.role = Role::Gone;
        self.report_usage(&*cx.host);
        self.update_congestion(cx);
    }

    /// Answers the request that deleted the stream, or those that failed to create it, and turns the rest away.
    fn answer_inbox(&mut self, cx: &mut Context) {
        let failure = self.creation_failure();
        let mut is_deletion = failure.is_none();
        while let Some(command) = self.inbox.front() {
            match (command.kind == CommandKind::Request).then(|| parse(cx, &command)).zip(Some(&failure)) {
                Some((Request { endpoint, body: Ok(Body::StreamCreate { .. }), .. }, Some(error))) => {
                    cx.answer_now(&command, &Answer::error(endpoint.response_type, error));
                }
                Some((Request { body: Ok(Body::AccountPurge), .. }, _)) => {
                    is_deletion = false;
                    cx.turn_away(&command);
                }
                Some((Request { endpoint, .. }, _)) if std::mem::take(&mut is_deletion) => {
                    cx.answer_now(&command, &Answer::new(endpoint.response_type, &DELETED));
                }
                _ => cx.turn_away(&command),
            }
            self.inbox.pop();
        }
    }
}
