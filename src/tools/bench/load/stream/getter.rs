//! Gets keys from a bucket. It accepts only the answer to the next request, and only if that holds the value and the
//! revision that the key was last given.

use std::sync::Arc;

use super::ledger::Ledger;
use super::sender::Sender;
use crate::base::text::printable;
use crate::protocol::headers::HeaderBlock;
use crate::protocol::server_op::Message;
use crate::tools::bench::load::body::Body;
use crate::tools::bench::load::frames::token;
use crate::tools::bench::load::role::{Context, Role};
use crate::tools::bench::load::subjects::Rows;
use crate::tools::bench::load::{Fault, stamp};

/// What a bucket should hold.
pub struct Contents {
    /// Each key's subject.
    pub keys: Arc<Rows>,
    pub ledger: Arc<Ledger>,
    pub body: Arc<Body>,
}

pub struct Getter {
    sender: Sender,
    contents: Contents,
    /// A reply subject without its token.
    reply_prefix: Vec<u8>,
    /// The number of the last request that was answered.
    answered: u64,
}

impl Contents {
    fn check(&self, key: usize, answer: &Message) -> Result<(), String> {
        let value = answer.answer().map_err(|error| error.to_string())?;
        let (revision, number) = self.ledger.last_put(key);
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
        } else if stamp::read_seq(value) != Some(number) || self.body.check(number, answer).is_err() {
            Err("the answer has the wrong value".into())
        } else {
            Ok(())
        }
    }
}

impl Getter {
    pub fn new(sender: Sender, contents: Contents, inbox: &str) -> Self {
        Self { answered: sender.answered(), sender, contents, reply_prefix: format!("{inbox}.").into_bytes() }
    }

    /// The key of the request whose answer is next.
    fn next_key(&self) -> usize {
        self.sender.requests().order().index(self.answered + 1, self.contents.ledger.key_count())
    }

    fn fault(&self, problem: String) -> Fault {
        Fault::Get { key: printable(self.contents.keys.get(self.next_key())), problem }
    }

    fn accept(&mut self, answer: &Message) -> Result<(), Fault> {
        let reply_token = answer.subject.strip_prefix(&self.reply_prefix[..]);
        let reply_token = reply_token.ok_or_else(|| Fault::Stray(printable(answer.subject)))?;
        if self.answered == self.sender.requests().made() || reply_token != token(self.answered + 1) {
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
        self.sender.is_task()
    }

    fn wake_ns(&self) -> u64 {
        self.sender.wake_ns()
    }

    fn tick(&mut self, cx: &mut Context) -> Result<bool, Fault> {
        self.sender.send(self.answered, cx)
    }

    fn handle_message(&mut self, message: &Message, cx: &mut Context) -> Result<(), Fault> {
        self.accept(message)?;
        cx.tally.counts.delivered += 1;
        Ok(())
    }

    fn end_read(&mut self, cx: &mut Context) -> Result<(), Fault> {
        self.sender.handle_answers(self.answered, cx);
        Ok(())
    }

    fn stop(&mut self) {
        self.sender.stop();
    }

    fn outstanding(&self) -> Option<Fault> {
        (!self.sender.is_settled()).then(|| self.fault("no answer came before the timeout".into()))
    }
}

#[cfg(test)]
mod tests {
    use super::super::requests::Requests;
    use super::super::sender::Quota;
    use super::*;
    use crate::tools::bench::load::subjects::Subjects;

    #[test]
    fn only_the_last_value_of_the_right_key_is_accepted() {
        let answer = |reply: &str, headers: &str, stamped: u64| {
            let (keys, ledger) = (Arc::new(Subjects::keys("$KV.B", 2)), Arc::new(Ledger::new(2)));
            ledger.note_put(0, 7, 7);
            let mut requests = Requests::new(Arc::new(keys.prefixed(b"GET.")), "in", None, &Body::plain(0), 4);
            assert!(requests.make(2, |_| {}).starts_with(b"PUB GET.$KV.B.key0 in.00000001 0\r\n\r\n"));
            let contents = Contents { keys, ledger, body: Arc::new(Body::plain(16)) };
            let sender = Sender::new(0, requests, 4, Quota::Exactly(0));
            let mut getter = Getter { answered: 0, ..Getter::new(sender, contents, "in") };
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
