//! How other threads reach a shard's thread: commands, and the descriptor that wakes it.

use std::io;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, SyncSender, sync_channel};

use rustix::event::{EventfdFlags, eventfd};

use super::files::workers::Workers;
use super::net::socket::Socket;
use crate::cluster::DialPlan;
use crate::jetstream::Service;
use crate::shard::{NewConnection, ShardTask};
use crate::transport::Codec;

/// With this many commands queued, the sender blocks, and new clients wait in the listener's backlog.
const COMMANDS_MAX: usize = 256;

pub enum Command {
    Adopt(Socket, NewConnection),
    /// A link that this server has dialled, with its transport and what has been read from it.
    AdoptDialled(Socket, NewConnection, (Box<DialPlan>, Option<Box<Codec>>), Vec<u8>),
    RunTask(ShardTask),
    /// Every shard is running, so streams from the disk may start.
    OpenStreams,
    /// A reload is switching JetStream on in a broker that started without it.
    AddJetStream(Arc<Service>, Arc<Workers>),
    /// Stop reading. The shard drops the sender once all that it has read is delivered.
    StopReading(Sender<()>),
    /// Close every connection. The thread ends once the last one is closed.
    CloseAll,
}

/// An eventfd that is watched for edges and never read.
pub struct Waker(OwnedFd);

impl Waker {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn wake(&self) {
        rustix::io::write(&self.0, &1_u64.to_ne_bytes()).expect("an eventfd takes 2^64 writes");
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub struct Mailbox {
    commands: SyncSender<Command>,
    pub waker: Waker,
}

impl Mailbox {
    pub fn new() -> io::Result<(Self, Receiver<Command>)> {
        let (commands, receiver) = sync_channel(COMMANDS_MAX);
        Ok((Self { commands, waker: Waker::new()? }, receiver))
    }

    /// Sends a command and wakes the shard. A command for a shard that has ended is dropped.
    pub fn send(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            self.waker.wake();
        }
    }
}
