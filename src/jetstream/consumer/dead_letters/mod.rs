//! Publishes the messages that a consumer has given up, and releases each only once a stream has confirmed storing it.
//!
//! Until then the dead letter is part of the consumer's progress. A crash before that is logged leaves the message
//! pending, so it is delivered again; a crash after it repeats the letter, under the same id.

mod owed;
mod sender;

pub(super) use self::owed::{DEAD_LETTERS_MAX, DeadLetter, DeadLetters};
pub(super) use self::sender::DeadLetterSender;
use super::{Consumer, ConsumerContext, DELIVERY_COST, Removal};
use crate::base::ids::StreamSeq;
use crate::jetstream::api::consumer::dead_letter::{DeadLetterOrigin, read_receipt};
use crate::jetstream::output::{OutputKind, Parts};
use crate::store::{Access, Wait};

/// Who would get a consumer's dead letters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeadLetterInterest {
    Nobody,
    /// Only clients, which cannot confirm a letter.
    Clients,
    /// A stream, or an import that may lead to one.
    Stream,
}

/// What came of an attempt to send a dead letter.
enum Attempt {
    Sent {
        bytes: usize,
    },
    /// The letter can never be sent, and is not owed any more.
    Dropped(Option<Removal>),
}

fn is_captured(cx: &ConsumerContext<'_>, subject: &str) -> bool {
    cx.shard.host.is_captured(cx.shard.shard(), cx.stream.account, subject.as_bytes())
}

impl Consumer {
    /// Owes a letter for a message that is not pending any more, if the config names a subject for dead letters.
    pub(super) fn owe_dead_letter(&mut self, cx: &mut ConsumerContext<'_>, seq: StreamSeq, letter: DeadLetter) {
        if let Some(sender) = self.dead_letter_sender.as_mut().filter(|_| !self.progress.owes_dead_letter(seq)) {
            self.progress.owe_dead_letter(seq, letter);
            sender.handle_owed(cx.now(), seq);
            cx.set_timer(sender.deadline());
        }
    }

    pub(super) fn retry_dead_letters(&mut self, cx: &ConsumerContext<'_>) {
        if let Some(sender) = &mut self.dead_letter_sender {
            sender.handle_timeout(cx.now(), self.progress.dead_letters(), |subject| is_captured(cx, subject));
        }
    }

    #[inline]
    pub fn has_dead_letters_to_send(&self) -> bool {
        self.dead_letter_sender.as_ref().is_some_and(|sender| sender.has_work())
    }

    pub fn dead_letter_interest(&mut self, cx: &mut ConsumerContext<'_>) -> DeadLetterInterest {
        match self.dead_letter_sender.as_ref().map(|sender| sender.subject()) {
            Some(subject) if is_captured(cx, subject) => DeadLetterInterest::Stream,
            Some(subject) if cx.shard.has_interest(cx.stream.account, subject.as_bytes()) => {
                DeadLetterInterest::Clients
            }
            _ => DeadLetterInterest::Nobody,
        }
    }

    /// The message whose dead letter is to be sent now. It stays the next until [`Consumer::send_dead_letter`] takes it.
    pub fn next_dead_letter(&mut self) -> Option<StreamSeq> {
        self.dead_letter_sender.as_mut()?.next(self.progress.dead_letters().unwrap_or(&DeadLetters::default()))
    }

    /// Sends the next dead letter, unless nobody would get it. A letter to a stream asks for a receipt, whose subject is
    /// `receipt_prefix`, the consumer's name and `seq`.
    pub fn send_dead_letter(
        &mut self,
        cx: &mut ConsumerContext<'_>,
        seq: StreamSeq,
        interest: DeadLetterInterest,
        receipt_prefix: &str,
    ) -> Result<Option<Removal>, Wait> {
        let attempt = match interest {
            DeadLetterInterest::Nobody => Attempt::Sent { bytes: 0 },
            DeadLetterInterest::Clients => self.publish_dead_letter(cx, seq, "")?,
            DeadLetterInterest::Stream => {
                self.publish_dead_letter(cx, seq, &format!("{receipt_prefix}{}.{}", self.name(), seq.0))?
            }
        };
        match attempt {
            Attempt::Sent { bytes } => {
                let sender = self.dead_letter_sender.as_mut().expect("only a sender has a next letter");
                sender.handle_sent(cx.now(), seq, (interest == DeadLetterInterest::Stream).then_some(bytes));
                cx.set_timer(sender.deadline());
                Ok(None)
            }
            Attempt::Dropped(removal) => {
                cx.mark_dirty();
                Ok(removal)
            }
        }
    }

    fn publish_dead_letter(
        &mut self,
        cx: &mut ConsumerContext<'_>,
        seq: StreamSeq,
        reply: &str,
    ) -> Result<Attempt, Wait> {
        let store = cx.store();
        let Some(found) = store.find(seq)? else {
            self.progress.forget(seq);
            return Ok(Attempt::Dropped(None));
        };
        let Some(stored) = store.read(&found, Access::Single)? else {
            self.progress.cancel_dead_letter(seq);
            return Ok(Attempt::Dropped(Some(Removal::Damaged(found))));
        };
        let letter = self.progress.dead_letters().and_then(|owed| owed.get(seq)).expect("the next letter is owed");
        let destination =
            self.dead_letter_sender.as_ref().expect("only a sender has a next letter").subject().as_bytes();
        let (content, mut headers) = (&stored.content, Vec::new());
        let origin = DeadLetterOrigin {
            stream: cx.stream_name(),
            consumer: self.name(),
            subject: content.subject,
            seq: seq.0,
            time: stored.time,
            deliveries: letter.deliveries,
            cause: &letter.cause,
        };
        if content.subject == destination || !origin.write(&mut headers, content.headers) {
            self.progress.give_up_dead_letter(seq);
            return Ok(Attempt::Dropped(None));
        }
        let (reply, payload) = (reply.as_bytes(), content.payload);
        // With a subject of its own, the letter counts among the deliveries that wait for a commit.
        cx.send(OutputKind::Request, Parts { destination, subject: destination, reply, headers: &headers, payload });
        let bytes = headers.len() + payload.len();
        store.charge(10 * DELIVERY_COST + (bytes / 2) as u32);
        Ok(Attempt::Sent { bytes })
    }

    /// Takes a stream's answer to the dead letter of message `seq`.
    pub fn handle_dead_letter_receipt(
        &mut self,
        cx: &mut ConsumerContext<'_>,
        seq: StreamSeq,
        payload: &[u8],
    ) -> Result<Option<Removal>, Wait> {
        let release = cx.stream.release_of(seq)?;
        let Some(sender) = &mut self.dead_letter_sender else { return Ok(None) };
        let receipt = read_receipt(payload);
        sender.handle_answer(seq, receipt.is_ok());
        cx.wake();
        match receipt {
            Ok(()) if self.progress.cancel_dead_letter(seq) => {
                self.progress.settle(seq);
                cx.mark_dirty();
                return Ok(release);
            }
            Err(cause) if sender.should_log_refusal() => {
                let (stream, name, subject) = (cx.stream_name(), &self.config.name, sender.subject());
                tracing::warn!("Consumer '{stream} > {name}' keeps a dead letter for {subject:?}: {cause:?}");
            }
            _ => {}
        }
        Ok(None)
    }
}
