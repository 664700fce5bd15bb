//! One connection in a run: its socket, its role, and the protocol's housekeeping.

use super::Fault;
use super::role::{Context, Role};
use super::tally::{Clock, Tally};
use super::wire::{Input, Output, Scratch};
use crate::base::text::printable;
use crate::protocol::server_op::{ServerOp, parse_op};
use crate::tools::bench::BenchError;
use crate::tools::client::{ClientError, Connection};

pub struct Client {
    input: Input,
    pub output: Output,
    pub role: Box<dyn Role>,
    awaits_pong: bool,
}

impl Client {
    pub fn new(connection: Connection, role: Box<dyn Role>) -> Result<Self, BenchError> {
        let (stream, session, unfinished) = connection.into_parts();
        stream.set_nonblocking(true).map_err(BenchError::system("set up a socket"))?;
        Ok(Self { input: Input::new(unfinished), output: Output::new(stream, session), role, awaits_pong: false })
    }

    /// Reads and handles all that the socket holds, and returns whether there was anything. A short read has emptied
    /// the socket, which saves the call that would only say so; with `to_end` the connection's end is sought too.
    pub fn receive(
        &mut self,
        scratch: &mut Scratch,
        tally: &mut Tally,
        clock: Clock,
        to_end: bool,
    ) -> Result<bool, Fault> {
        let mut received = false;
        loop {
            let (len, filled) = self.input.read(&mut self.output, scratch, |input, output| {
                dispatch(input, &mut *self.role, &mut self.awaits_pong, &mut Context { output, tally, clock })
            })?;
            received |= len > 0;
            if len == 0 || !(filled || to_end) {
                return Ok(received);
            }
        }
    }

    /// Sends a last PING. Its PONG comes after any duplicate that the server still holds for this connection.
    pub fn ping(&mut self) -> Result<(), Fault> {
        self.awaits_pong = true;
        Ok(self.output.send(b"PING\r\n")?)
    }

    pub fn outstanding(&self) -> Option<Fault> {
        self.role.outstanding().or((self.awaits_pong || !self.output.is_drained()).then_some(Fault::Stalled))
    }
}

/// Handles the whole operations in `input`, and returns their length.
fn dispatch(input: &[u8], role: &mut dyn Role, awaits_pong: &mut bool, cx: &mut Context) -> Result<usize, Fault> {
    let mut used = 0;
    while used < input.len() {
        used += role.take_expected(&input[used..], cx);
        let Some((op, len)) = parse_op(&input[used..]).map_err(ClientError::from)? else { break };
        used += len;
        match op {
            ServerOp::Message(message) => role.handle_message(&message, cx)?,
            ServerOp::Ping => cx.output.send(b"PONG\r\n")?,
            ServerOp::Pong => *awaits_pong = false,
            ServerOp::Err(text) => return Err(ClientError::Server(printable(text)).into()),
            ServerOp::Info(_) | ServerOp::Ok => {}
        }
    }
    role.end_read(cx)?;
    Ok(used)
}
