//! What one connection does during a run. The worker owns the socket and answers PINGs; a role has the traffic.

pub mod churn;
pub mod idle;
pub mod member;
pub mod publisher;
pub mod request;
pub mod slow;
pub mod subscriber;

use super::Fault;
use super::tally::{Clock, Tally};
use super::wire::Output;
use crate::base::text::printable;
use crate::protocol::server_op::Message;

/// What a role works with.
pub struct Context<'a> {
    pub output: &'a mut Output,
    pub tally: &'a mut Tally,
    pub clock: Clock,
}

pub trait Role: Send {
    /// Sends whatever opens the run.
    fn start(&mut self, _cx: &mut Context) -> Result<(), Fault> {
        Ok(())
    }

    /// Whether the role sends of its own accord, and so needs a `tick` in turns of the loop.
    fn is_source(&self) -> bool {
        false
    }

    /// Whether the role may time messages, and so needs room for samples.
    fn is_receiver(&self) -> bool {
        true
    }

    /// A source needs no `tick` before this time. Only a `tick` may bring it forward.
    fn wake_ns(&self) -> u64 {
        0
    }

    /// Whether the role has a fixed amount to do. The measured time is then the time to settle, with no warm-up.
    fn is_task(&self) -> bool {
        false
    }

    /// Sends what is due, and returns whether there was anything.
    fn tick(&mut self, _cx: &mut Context) -> Result<bool, Fault> {
        Ok(false)
    }

    /// The fast path: takes the leading frames of `input` that are byte for byte the ones expected, and returns their
    /// length. Whatever it leaves goes through the parser.
    fn take_expected(&mut self, _input: &[u8], _cx: &mut Context) -> usize {
        0
    }

    fn handle_message(&mut self, message: &Message, _cx: &mut Context) -> Result<(), Fault> {
        Err(Fault::Stray(printable(message.subject)))
    }

    /// Called after the messages of one read.
    fn end_read(&mut self, _cx: &mut Context) -> Result<(), Fault> {
        Ok(())
    }

    /// Called when the measured time is over.
    fn stop(&mut self) {}

    /// Called once every role is settled and the server has been measured, for a last check.
    fn close(&mut self, _cx: &mut Context) -> Result<(), Fault> {
        Ok(())
    }

    /// Once the measured time is over: the fault to report if nothing more happens, or `None` when settled.
    fn outstanding(&self) -> Option<Fault> {
        None
    }
}
