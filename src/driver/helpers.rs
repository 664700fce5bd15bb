//! Thread pools for the shards' [`Job`]s, such as password checks and TLS handshakes. They start with the first job,
//! and run at a lower priority than the shards.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use rustix::process::setpriority_process;
use rustix::thread::gettid;
use tracing::error;

use super::mailbox::{Command, Mailbox};
use crate::base::ids::ShardId;
use crate::shard::{Cost, Job};

const THREADS_PER_COST_MAX: usize = 8;
/// The threads for jobs that mostly wait. Their number does not depend on the CPUs.
const WAITING_THREADS: usize = 32;

type Task = (ShardId, Job);

/// The threads end when this is dropped.
pub struct Helpers {
    small: Sender<Task>,
    large: Sender<Task>,
    waiting: Sender<Task>,
}

impl Helpers {
    /// Call on a thread that is not pinned: the helpers inherit its CPUs.
    pub fn start(mailboxes: &Arc<[Mailbox]>) -> std::io::Result<Self> {
        let threads = mailboxes.len().min(THREADS_PER_COST_MAX);
        Ok(Self {
            small: start_pool(mailboxes, threads, 5)?,
            large: start_pool(mailboxes, threads, 10)?,
            waiting: start_pool(mailboxes, WAITING_THREADS, 5)?,
        })
    }

    pub fn submit(&self, shard: ShardId, job: Job) {
        let queue = match job.cost {
            Cost::Small => &self.small,
            Cost::Large => &self.large,
            Cost::Waiting => &self.waiting,
        };
        _ = queue.send((shard, job));
    }
}

/// Starts a pool with one thread, which starts the others when the first job arrives.
fn start_pool(mailboxes: &Arc<[Mailbox]>, threads: usize, niceness: i32) -> std::io::Result<Sender<Task>> {
    let (sender, receiver) = mpsc::channel();
    let mailboxes = Arc::clone(mailboxes);
    let first = move || {
        let Ok(task) = receiver.recv() else { return };
        // The other threads inherit the priority. If it cannot be lowered, that costs only latency.
        _ = setpriority_process(Some(gettid()), niceness);
        let tasks = Arc::new(Mutex::new(receiver));
        for _ in 1..threads {
            let (tasks, mailboxes) = (Arc::clone(&tasks), Arc::clone(&mailboxes));
            if let Err(cause) = builder().spawn(move || serve(&tasks, &mailboxes)) {
                error!("Cannot start another thread for logins: {cause}");
            }
        }
        carry_out(task, &mailboxes);
        serve(&tasks, &mailboxes);
    };
    builder().spawn(first).map(|_| sender)
}

fn builder() -> thread::Builder {
    thread::Builder::new().name("corelay-login".into())
}

fn serve(tasks: &Mutex<Receiver<Task>>, mailboxes: &[Mailbox]) {
    let next = || tasks.lock().expect("a panic aborts").recv().ok();
    std::iter::from_fn(next).for_each(|task| carry_out(task, mailboxes));
}

fn carry_out((shard, job): Task, mailboxes: &[Mailbox]) {
    if job.deadline.is_none_or(|deadline| Instant::now() < deadline) {
        super::or_abort(|| mailboxes[shard.index()].send(Command::RunTask((job.run)())));
    }
}
