//! Memory streams and memory consumers that an import has left on the disk. They stay there until a broker serves their
//! account, and from then on are in memory alone, like any others. So a start with the wrong accounts loses nothing.

use std::io;

use tracing::warn;

use crate::base::time::{Nanos, SECOND, SteadyTime};
use crate::jetstream::Opened;
use crate::jetstream::api::Storage;
use crate::jetstream::stream::{Saved, Stream, notes};
use crate::store::{Access, Condition, Disk, Store, Wait};

/// What is kept of the files while they are read.
const CACHE_BYTES_MAX: usize = 8 << 20;
/// Rounds of reads that one message may take.
const ROUNDS_MAX: usize = 32;

/// What an imported stream has on the disk only until it is served.
pub enum Volatile {
    /// Those with `mem_storage`, if it has any.
    Consumers,
    /// All of it. It has been read into memory from this store.
    Stream(Box<Store>),
}

impl Opened {
    /// Reads the imported memory streams into memory. It blocks. One that cannot be read is served from its files.
    pub fn load_memory_streams(&mut self, disk: &dyn Disk) {
        for saved in self.streams.iter_mut().filter(|saved| saved.config.storage == Storage::Memory) {
            if let Err(error) = saved.load_into_memory(disk) {
                warn!("The imported memory stream '{}' stays on the disk: {error}", saved.config.name);
            }
        }
    }
}

impl Saved {
    fn load_into_memory(&mut self, disk: &dyn Disk) -> io::Result<()> {
        let mut memory = Store::in_memory();
        let (mut rounds, mut now) = (0, SteadyTime::ZERO);
        loop {
            match copy_next(&self.store, &mut memory, self.config.duplicate_window) {
                Ok(true) => rounds = 0,
                Ok(false) => break,
                Err(Wait) if rounds == ROUNDS_MAX => return Err(io::Error::other("its files cannot be read")),
                Err(Wait) => {
                    rounds += 1;
                    now += SECOND;
                    self.store.run_reads(disk, now, CACHE_BYTES_MAX);
                }
            }
        }
        let totals = *self.store.totals();
        if memory.totals().messages != totals.messages {
            return Err(io::Error::other("some of its messages are damaged"));
        }
        memory.set_last(totals.last_seq, totals.last_time);
        let files = std::mem::replace(&mut self.store, memory);
        self.arrival.volatile = Some(Volatile::Stream(Box::new(files)));
        Ok(())
    }
}

/// Returns false at the end, and at a message that is damaged.
fn copy_next(files: &Store, memory: &mut Store, duplicate_window: Nanos) -> Result<bool, Wait> {
    let next = memory.totals().last_seq.next();
    let Some(found) = files.first_from(next)? else { return Ok(false) };
    let Some(stored) = files.read(&found, Access::InOrder)? else { return Ok(false) };
    let subject = memory.find_subject(stored.content.subject);
    memory.append_at(stored.seq, stored.time, stored.content, subject);
    memory.refuel();
    memory.expire_ids(|_, time| time > stored.time - duplicate_window);
    Ok(true)
}

impl Stream {
    /// Takes them off the disk once the stream is served or deleted, so that no restart brings back their old state.
    #[cold]
    pub(super) fn release_volatile(&mut self) {
        if self.subscriptions.is_dormant() && *self.store.condition() == Condition::Ready {
            return;
        }
        match self.transfers.volatile.take() {
            Some(Volatile::Stream(mut files)) => {
                let name = self.config.name.clone();
                self.store.delegate(move |disk| {
                    if !files.destroy_now(disk) {
                        warn!("The files of the imported memory stream '{name}' remain, so a restart will serve them");
                    }
                });
            }
            Some(Volatile::Consumers) if *self.store.condition() == Condition::Ready => {
                for consumer in self.consumers.iter().filter(|consumer| consumer.config().mem_storage) {
                    self.store.note(|note| notes::write_deletion(note, consumer));
                }
            }
            _ => {}
        }
    }
}
