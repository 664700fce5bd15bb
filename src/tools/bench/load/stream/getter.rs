//! Gets keys from a bucket with a fixed number of requests in flight. It accepts only the answer to the next request,
//! and only if that holds the value and the revision that the key was last given.

use super::frames::{Frames, Order, token};
use crate::base::text::printable;
use crate::protocol::headers::HeaderBlock;
use crate::protocol::server_op::Message;
use crate::tools::bench::load::role::{Context, Role};
use crate::tools::bench::load::subjects::Rows;
use crate::tools::bench::load::{Fault, stamp};

/// What a bucket should hold.
pub struct Contents {
    /// Each key's subject.
    pub keys: Rows,
    /// Each key's revision, which is stamped on its value too.
    pub revisions: Vec<u32>,
    pub value_bytes: usize,
}

pub struct Getter {
    frames: Frames,
    contents: Contents,
    /// A reply subject without its token.
    reply_prefix: Vec<u8>,
    in_flight: u64,
    /// The number of the last request that was answered, and of the last that is to be made, if that is known.
    answered: u64,
    last: Option<u64>,
}

impl Contents {
    /// After `stored` puts in the scattered order, which must have reached every key.
    pub fn after(stored: u64, keys: Rows, value_bytes: usize) -> Self {
        let mut revisions = vec![0; keys.count()];
        (1..=stored).for_each(|seq| revisions[Order::Scattered.index(seq, keys.count())] = seq as u32);
        Self { keys, revisions, value_bytes }
    }

    fn check(&self, key: usize, answer: &Message) -> Result<(), String> {
        let (value, revision) = (answer.answer().map_err(|error| error.to_string())?, self.revisions[key]);
        let (mut subject, mut seq) = (None, None);
        for (name, value) in HeaderBlock(answer.headers).fields() {
            match name {
                b"Nats-Subject" => subject = Some(value),
                b"Nats-Sequence" => seq = Some(value),
                _ => {}
            }
        }
        let [subject, seq] = [subject, seq].map(|field| field.unwrap_or_default().trim_ascii());
        if subject != self.keys.get(key) {
            Err(format!("the answer is for `{}`", printable(subject)))
        } else if seq != itoa::Buffer::new().format(revision).as_bytes() {
            Err(format!("the answer has revision `{}`, and the last put had {revision}", printable(seq)))
        } else if value.len() != self.value_bytes || stamp::seq(value) != Some(revision.into()) {
            Err("the answer has the wrong value".into())
        } else {
            Ok(())
        }
    }
}

impl Getter {
    /// Gets each key once.
    pub fn of_every_key(stream: &str, contents: Contents, inbox: &str, in_flight: u64) -> Self {
        let (prefix, last) = (format!("$JS.API.DIRECT.GET.{stream}."), contents.keys.count() as u64);
        let subjects = contents.keys.prefixed(prefix.as_bytes());
        let frames = Frames::new(subjects, inbox, None, 0, in_flight).in_order(Order::Scattered, 0);
        let reply_prefix = format!("{inbox}.").into_bytes();
        Self { frames, contents, reply_prefix, in_flight, answered: 0, last: Some(last) }
    }

    /// Gets keys at random instead, for as long as the run lasts.
    pub fn at_random(self) -> Self {
        let answered = self.contents.keys.count() as u64;
        Self { frames: self.frames.in_order(Order::Scattered, answered), answered, last: None, ..self }
    }

    /// The key of the request whose answer is next.
    fn next_key(&self) -> usize {
        Order::Scattered.index(self.answered + 1, self.contents.revisions.len())
    }

    fn fault(&self, problem: String) -> Fault {
        Fault::Get { key: printable(self.contents.keys.get(self.next_key())), problem }
    }

    fn accept(&mut self, answer: &Message) -> Result<(), Fault> {
        let reply_token = answer.subject.strip_prefix(&self.reply_prefix[..]);
        let reply_token = reply_token.ok_or_else(|| Fault::Stray(printable(answer.subject)))?;
        if self.answered == self.frames.made() || reply_token != token(self.answered + 1) {
            return Err(self.fault("the answer to another request came in its place".into()));
        }
        self.contents.check(self.next_key(), answer).map_err(|problem| self.fault(problem))?;
        self.answered += 1;
        Ok(())
    }
}

impl Role for Getter {
    fn is_source(&self) -> bool {
        true
    }

    fn is_task(&self) -> bool {
        self.last.is_some()
    }

    fn tick(&mut self, cx: &mut Context) -> Result<bool, Fault> {
        let room = self.last.unwrap_or(u64::MAX).min(self.answered + self.in_flight) - self.frames.made();
        if room == 0 || !cx.output.is_drained() {
            return Ok(false);
        }
        cx.output.send(self.frames.make(room))?;
        Ok(true)
    }

    fn handle_message(&mut self, message: &Message, cx: &mut Context) -> Result<(), Fault> {
        self.accept(message)?;
        cx.tally.counts.delivered += 1;
        Ok(())
    }

    fn stop(&mut self) {
        self.last = Some(self.frames.made());
    }

    fn outstanding(&self) -> Option<Fault> {
        let is_owed = self.last.is_none_or(|last| self.answered < last);
        is_owed.then(|| self.fault("no answer came before the timeout".into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::bench::load::subjects::Subjects;

    #[test]
    fn only_the_last_value_of_the_right_key_is_accepted() {
        let answer = |reply: &str, headers: &str, stamped: u64| {
            let contents = Contents { keys: Subjects::keys("$KV.B", 2), revisions: vec![7, 2], value_bytes: 16 };
            let mut getter = Getter::of_every_key("KV_B", contents, "in", 4);
            assert!(getter.frames.make(2).starts_with(b"PUB $JS.API.DIRECT.GET.KV_B.$KV.B.key0 in.00000001 0\r\n\r\n"));
            let mut payload = [0; 16];
            stamp::put_seq(&mut payload, stamped);
            let (subject, headers) = (reply.as_bytes(), headers.as_bytes());
            let message = Message { subject, sid: b"1", reply: None, headers, payload: &payload };
            getter.accept(&message).map_err(|fault| fault.to_string())
        };
        let good = "NATS/1.0\r\nNats-Stream: KV_B\r\nNats-Subject: $KV.B.key0\r\nNats-Sequence: 7\r\n\r\n";
        assert_eq!(answer("in.00000001", good, 7), Ok(()));
        for (reply, headers, stamped, part) in [
            ("in.00000002", good, 7, "another request"),
            ("in.00000001", good, 1, "the get of `$KV.B.key0` failed: the answer has the wrong value"),
            ("in.00000001", &good.replace(": 7", ": 1"), 7, "has revision `1`, and the last put had 7"),
            ("in.00000001", &good.replace("key0", "key1"), 7, "is for `$KV.B.key1`"),
            ("in.00000001", "NATS/1.0 404 Message Not Found\r\n\r\n", 7, "404 Message Not Found"),
        ] {
            let fault = answer(reply, headers, stamped).unwrap_err();
            assert!(fault.contains(part), "{fault}");
        }
    }
}
