//! The shards' threads. Either all of them start or none does, and they stop without losing what they have read.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::Kind;
use super::epoll::Epoll;
use super::files::Files;
use super::files::workers::Workers;
use super::helpers::Helpers;
use super::mailbox::{Command, Mailbox};
use super::remote::Remote;
use super::turn::Turns;
use super::uring::Prepared;
use crate::base::ids::ShardId;
use crate::shard::{Shard, Shared};

/// How long a shutdown waits for messages that are between shards, or held for a paused publisher.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(2);

/// Where and how shards run.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placement {
    /// The CPU of each shard.
    pub cpus: Vec<usize>,
    pub spin: Duration,
}

/// Dropping this flushes and closes every connection, and waits for the threads.
pub struct ShardThreads {
    mailboxes: Arc<[Mailbox]>,
    shared: Arc<Shared>,
    helpers: Arc<Helpers>,
    threads: Vec<JoinHandle<()>>,
    workers: Option<Arc<Workers>>,
}

enum Driver {
    Uring(Box<Prepared>),
    Epoll(Epoll),
}

impl ShardThreads {
    pub fn start(
        kind: Kind,
        placement: &Placement,
        shared: &Arc<Shared>,
        workers: Option<Arc<Workers>>,
    ) -> io::Result<Self> {
        let ends = placement.cpus.iter().map(|_| Mailbox::new()).collect::<io::Result<Vec<_>>>()?;
        let (mailboxes, receivers): (Vec<_>, Vec<_>) = ends.into_iter().unzip();
        let prepare = |mailbox: &Mailbox| match kind {
            Kind::Uring => Prepared::new(&mailbox.waker).map(|prepared| Driver::Uring(Box::new(prepared))),
            Kind::Epoll => Epoll::new(&mailbox.waker).map(Driver::Epoll),
        };
        let drivers = mailboxes.iter().map(prepare).collect::<io::Result<Vec<_>>>()?;
        let mailboxes = mailboxes.into();
        let helpers = Arc::new(Helpers::start(&mailboxes)?);
        let mut shard_threads = Self { mailboxes, shared: Arc::clone(shared), helpers, threads: Vec::new(), workers };
        for (id, (driver, commands)) in ShardId::all(drivers.len()).zip(drivers.into_iter().zip(receivers)) {
            shard_threads.spawn(id, driver, commands, placement)?;
        }
        shard_threads.mailboxes.iter().for_each(|mailbox| mailbox.send(Command::OpenStreams));
        Ok(shard_threads)
    }

    /// Returns once the shard is running.
    fn spawn(
        &mut self,
        id: ShardId,
        driver: Driver,
        commands: Receiver<Command>,
        placement: &Placement,
    ) -> io::Result<()> {
        let (shared, helpers) = (Arc::clone(&self.shared), Arc::clone(&self.helpers));
        let (cpu, spin, mailboxes) = (placement.cpus[id.index()], placement.spin, self.mailboxes());
        let files = self.workers.clone().map(|workers| Files::new(id, workers, self.mailboxes()));
        let (report, outcome) = mpsc::channel();
        let body = move || {
            let hosted = driver.host().and_then(|run| pin_to(cpu).map(|()| run));
            let Ok(run) = hosted.map_err(|error| report.send(error)) else { return };
            // The shard is built after pinning, so that its memory is near its CPU.
            let shard = Shard::new(id, shared, fastrand::u64(..), Instant::now());
            drop(report);
            super::or_abort(|| run(Turns { id, shard, commands, mailboxes, helpers, files, spin }));
        };
        let builder = thread::Builder::new().name(format!("corelay-{}", id.0)).stack_size(crate::shard::STACK_BYTES);
        self.threads.push(builder.spawn(body)?);
        outcome.recv().map_or(Ok(()), Err)
    }

    pub fn remote(&self) -> Remote {
        Remote { mailboxes: self.mailboxes(), shared: Arc::clone(&self.shared) }
    }

    pub(super) fn mailboxes(&self) -> Arc<[Mailbox]> {
        Arc::clone(&self.mailboxes)
    }
}

impl Driver {
    fn host(self) -> io::Result<Box<dyn FnOnce(Turns)>> {
        Ok(match self {
            Self::Uring(prepared) => Box::new(prepared.host()?),
            Self::Epoll(epoll) => Box::new(|turns| epoll.run(turns)),
        })
    }
}

fn pin_to(cpu: usize) -> io::Result<()> {
    let is_pinned = core_affinity::set_for_current(core_affinity::CoreId { id: cpu });
    is_pinned.then_some(()).ok_or_else(|| io::Error::other(format!("cannot pin a thread to CPU {cpu}")))
}

impl Drop for ShardThreads {
    fn drop(&mut self) {
        let (when_delivered, delivered) = mpsc::channel();
        self.mailboxes.iter().for_each(|mailbox| mailbox.send(Command::StopReading(when_delivered.clone())));
        drop(when_delivered);
        _ = delivered.recv_timeout(DELIVERY_TIMEOUT);
        self.mailboxes.iter().for_each(|mailbox| mailbox.send(Command::CloseAll));
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
