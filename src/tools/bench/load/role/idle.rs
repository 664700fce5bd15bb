//! Holds one subscription in silence. Once the server has been measured, one message proves that it was kept.

use super::{Context, Role};
use crate::base::text::printable;
use crate::protocol::server_op::Message;
use crate::tools::bench::load::Fault;

pub struct Idler {
    subject: String,
    awaits_proof: bool,
}

impl Idler {
    pub fn new(subject: String) -> Self {
        Self { subject, awaits_proof: false }
    }
}

impl Role for Idler {
    fn close(&mut self, cx: &mut Context) -> Result<(), Fault> {
        self.awaits_proof = true;
        Ok(cx.output.send(format!("PUB {} 0\r\n\r\n", self.subject).as_bytes())?)
    }

    fn handle_message(&mut self, message: &Message, _cx: &mut Context) -> Result<(), Fault> {
        if std::mem::take(&mut self.awaits_proof) && message.subject == self.subject.as_bytes() {
            Ok(())
        } else {
            Err(Fault::Stray(printable(message.subject)))
        }
    }

    fn outstanding(&self) -> Option<Fault> {
        self.awaits_proof.then_some(Fault::Missing { expected: 0 })
    }
}
