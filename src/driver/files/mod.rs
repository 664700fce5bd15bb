//! One shard's file I/O. An append or a read of a file that is open goes to the driver, if that can do it without
//! blocking; everything else goes to the workers, which also open files.

pub mod disk;
pub mod workers;

use std::fs::File;
use std::sync::Arc;
use std::time::Instant;

use hashbrown::HashMap;

use self::workers::{CompletionQueue, RequestContext, Workers};
use super::descriptors::DescriptorBudget;
use super::mailbox::Mailbox;
use super::turn::Io;
use crate::base::ids::ShardId;
use crate::shard::Shard;
use crate::store::{Completion, FileName, Request};

/// The outcome of a request that the driver carried out itself.
pub enum Attempt {
    Done(Completion),
    /// The transfer was cut short or failed. A worker repeats the whole request, to finish it or learn the error.
    Unfinished(Request),
}

pub struct Files {
    workers: Arc<Workers>,
    /// They start with the first write to a journal.
    journal_workers: Option<Arc<Workers>>,
    completion_queue: Arc<CompletionQueue>,
    /// The open files, each with the value of `uses` at its last use.
    open: HashMap<FileName, (Arc<File>, u64)>,
    uses: u64,
    closes: u64,
    /// The number of requests under way: first those that clients wait for, and then background jobs.
    under_way: [usize; 2],
    /// How many of the first are writes to the journal.
    journal_writes: usize,
    /// A scratch buffer, which is empty between turns.
    done: Vec<(RequestContext, Completion)>,
}

impl Files {
    pub fn new(shard: ShardId, workers: Arc<Workers>, mailboxes: Arc<[Mailbox]>) -> Self {
        let completion_queue = Arc::new(CompletionQueue { shard, mailboxes, done: Default::default() });
        Self {
            workers,
            journal_workers: None,
            completion_queue,
            open: HashMap::new(),
            uses: 0,
            closes: 0,
            under_way: [0; 2],
            journal_writes: 0,
            done: Vec::new(),
        }
    }

    /// Whether clients are waiting for file work, whose thread may need this shard's CPU for long.
    pub fn is_awaited(&self) -> bool {
        self.under_way[0] > self.journal_writes
    }

    /// The worker of such a write needs a CPU only for moments.
    pub fn is_writing_journal(&self) -> bool {
        self.journal_writes > 0
    }

    pub fn is_idle(&self) -> bool {
        self.under_way == [0; 2]
    }

    pub fn start(&mut self, shard: &mut Shard, io: &mut impl Io) {
        while let Some((user, request)) = shard.poll_disk() {
            if matches!(request, Request::Close(..) | Request::CloseJournal(_)) {
                self.close(&request);
                continue;
            }
            let is_background = matches!(request, Request::BackgroundJob(_));
            let mut context = RequestContext { user, is_background, file: None, closes: self.closes };
            self.under_way[usize::from(is_background)] += 1;
            if let Some((id, (file, used))) = request.file().and_then(|id| Some((id, self.open.get_mut(&id)?))) {
                self.uses += 1;
                (context.file, *used) = (Some((id, Arc::clone(file))), self.uses);
            }
            if matches!(request, Request::Journal(_)) {
                self.start_journal_write(context, request);
            } else if let Some((context, request)) = io.start_on_file(context, request) {
                self.workers.submit(&self.completion_queue, context, request);
            }
        }
    }

    /// A direct write on a ring would end in a kernel thread that is bound to the CPU of the disk's interrupt. A busy
    /// program there can delay that thread until the next tick, so every driver leaves the journal to workers.
    fn start_journal_write(&mut self, context: RequestContext, request: Request) {
        let start = || self.workers.start_for_journal().map_or_else(|_| Arc::clone(&self.workers), Arc::new);
        self.journal_workers.get_or_insert_with(start).submit(&self.completion_queue, context, request);
        self.journal_writes += 1;
    }

    /// Has a worker close the files that a request names. Closing the last descriptor of a removed file frees its
    /// blocks, which takes too long for a shard.
    fn close(&mut self, request: &Request) {
        self.closes += 1;
        let closing: Vec<_> = self.open.extract_if(|&name, _| request.closes(name)).collect();
        if !closing.is_empty() {
            self.workers.drop_in_background(closing);
        }
    }

    /// Tells the shard what has completed.
    pub fn finish(&mut self, shard: &mut Shard, io: &mut impl Io, now: Instant, was_woken: bool) {
        let mut done = std::mem::take(&mut self.done);
        if was_woken && !self.is_idle() {
            std::mem::swap(&mut done, &mut self.completion_queue.done.lock().expect("a panic aborts"));
        }
        while let Some((context, attempt)) = io.poll_file() {
            match attempt {
                Attempt::Done(completion) => done.push((context, completion)),
                Attempt::Unfinished(request) => self.workers.submit(&self.completion_queue, context, request),
            }
        }
        for (context, completion) in done.drain(..) {
            self.under_way[usize::from(context.is_background)] -= 1;
            self.journal_writes -= usize::from(completion.is_of_journal_write());
            // Keep the file open only if none was closed meanwhile, since this one may have been deleted.
            if let Some((id, file)) =
                context.file.filter(|(id, _)| context.closes == self.closes && !self.open.contains_key(id))
            {
                self.keep(id, file);
            }
            shard.handle_disk(now, context.user, completion);
        }
        self.done = done;
    }

    /// Keeps a file open. If the shard has used its share of descriptors, the least recently used file is closed.
    fn keep(&mut self, id: FileName, file: Arc<File>) {
        let open_max = (DescriptorBudget::now(true).open_segments_max() / self.completion_queue.mailboxes.len()).max(2);
        while self.open.len() >= open_max
            && let Some((&oldest, _)) = self.open.iter().min_by_key(|(_, (_, used))| *used)
        {
            self.open.remove(&oldest);
        }
        self.open.insert(id, (file, self.uses));
    }
}
