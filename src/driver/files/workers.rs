//! The threads that do the file work which would block a shard. Those that all shards share are not pinned.
//!
//! Background jobs have threads of their own, so that an append never waits behind a compaction. The queues need no
//! limit, since each stream has only a few requests under way.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};

use super::disk::RealDisk;
use crate::base::ids::ShardId;
use crate::driver::descriptors::DescriptorBudget;
use crate::driver::mailbox::Mailbox;
use crate::jetstream::DiskUser;
use crate::store::{Completion, DiskFile, FileName, JournalWrite, Request};

/// The threads for work that clients wait for. They mostly wait for the disk, which can do several syncs at once.
const FOREGROUND_THREADS: usize = 12;
const BACKGROUND_THREADS: usize = 2;

/// The context of a request, which comes back with its completion.
pub struct RequestContext {
    pub user: DiskUser,
    pub is_background: bool,
    /// The request's file, if it has one and that is open.
    pub file: Option<(FileName, Arc<File>)>,
    /// How many times the shard had closed files when it made the request.
    pub closes: u64,
}

/// Where one shard's completions go.
pub struct CompletionQueue {
    pub shard: ShardId,
    pub mailboxes: Arc<[Mailbox]>,
    pub done: Mutex<Vec<(RequestContext, Completion)>>,
}

enum Task {
    Request(Arc<CompletionQueue>, RequestContext, Request),
    Drop(Box<dyn Send>),
}

#[derive(Default)]
struct Queue {
    /// The tasks, and whether the threads should end once none is left.
    tasks: Mutex<(VecDeque<Task>, bool)>,
    changed: Condvar,
}

/// Dropping this waits for the work that is under way, and then unlocks the store.
pub struct Workers {
    disk: Arc<RealDisk>,
    /// The queue for work that clients wait for, and then the one for background jobs.
    queues: [Arc<Queue>; 2],
    threads: Vec<JoinHandle<()>>,
}

impl Workers {
    pub fn start(disk: Arc<RealDisk>) -> io::Result<Self> {
        Self::with_threads(disk, "corelay-disk", FOREGROUND_THREADS, BACKGROUND_THREADS)
    }

    /// Starts threads for the calling shard's journal. They inherit its CPU, which it gives up while it waits for them.
    /// On another CPU, a shard that polls could keep them waiting until the next tick.
    pub fn start_for_journal(&self) -> io::Result<Self> {
        Self::with_threads(Arc::clone(&self.disk), "corelay-journal", JournalWrite::UNDER_WAY_MAX, 0)
    }

    fn with_threads(disk: Arc<RealDisk>, name: &str, foreground: usize, background: usize) -> io::Result<Self> {
        let mut workers = Self { disk, queues: Default::default(), threads: Vec::new() };
        for index in 0..foreground + background {
            let (queue, disk) =
                (Arc::clone(&workers.queues[usize::from(index >= foreground)]), Arc::clone(&workers.disk));
            let work = move || std::iter::from_fn(|| queue.next()).for_each(|task| task.run(&disk));
            workers.threads.push(thread::Builder::new().name(name.into()).spawn(|| crate::driver::or_abort(work))?);
        }
        Ok(workers)
    }

    pub fn submit(&self, completion_queue: &Arc<CompletionQueue>, context: RequestContext, request: Request) {
        self.queues[usize::from(context.is_background)].push(Task::Request(
            Arc::clone(completion_queue),
            context,
            request,
        ));
    }

    pub fn drop_in_background(&self, garbage: impl Send + 'static) {
        self.queues[1].push(Task::Drop(Box::new(garbage)));
    }
}

impl Queue {
    fn push(&self, task: Task) {
        self.tasks.lock().expect("a panic aborts").0.push_back(task);
        self.changed.notify_one();
    }

    fn next(&self) -> Option<Task> {
        let is_idle = |(tasks, is_ending): &mut (VecDeque<Task>, bool)| tasks.is_empty() && !*is_ending;
        self.changed
            .wait_while(self.tasks.lock().expect("a panic aborts"), is_idle)
            .expect("a panic aborts")
            .0
            .pop_front()
    }
}

impl RequestContext {
    fn open(&mut self, disk: &RealDisk, id: FileName) -> io::Result<&dyn DiskFile> {
        let file = match self.file.take() {
            Some((_, file)) => file,
            None => Arc::new(DescriptorBudget::now(true).leave_process_reserve(disk.open_for_shard(id)?)),
        };
        Ok(&*self.file.insert((id, file)).1)
    }
}

impl Task {
    fn run(self, disk: &RealDisk) {
        let (completion_queue, mut context, request) = match self {
            Self::Request(completion_queue, context, request) => (completion_queue, context, request),
            Self::Drop(garbage) => return drop(garbage),
        };
        let completion = match request.file() {
            Some(name) => Some(request.run_on(context.open(disk, name))),
            None => request.run(disk),
        };
        if let Some(completion) = completion {
            completion_queue.done.lock().expect("a panic aborts").push((context, completion));
            completion_queue.mailboxes[completion_queue.shard.index()].waker.wake();
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        for queue in &self.queues {
            queue.tasks.lock().expect("a panic aborts").1 = true;
            queue.changed.notify_all();
        }
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
