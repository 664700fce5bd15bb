//! Memory streams and memory consumers that an import has left on the disk. They stay there until a broker serves their
//! account, and from then on are in memory alone, like any others. So a start with the wrong accounts loses nothing.

use std::io;

use tracing::warn;

use crate::base::time::{Nanos, SECOND, SteadyTime};
use crate::jetstream::Opened;
use crate::jetstream::api::Storage;
use crate::jetstream::stream::RecoveredStream;
use crate::jetstream::stream::state::StreamState;
use crate::store::{Access, Disk, Store, Wait};

/// What is kept of the files while they are read.
const CACHE_BYTES_MAX: usize = 8 << 20;
/// Rounds of reads that one message may take.
const ROUNDS_MAX: usize = 32;

impl Opened {
    /// Reads the imported memory streams into memory. It blocks. One that cannot be read is served from its files.
    pub fn load_memory_streams(&mut self, disk: &dyn Disk) {
        for saved in self.streams.iter_mut().filter(|saved| saved.state.config().storage == Storage::Memory) {
            if let Err(error) = saved.load_into_memory(disk) {
                warn!("The imported memory stream '{}' stays on the disk: {error}", saved.state.config().name);
            }
        }
    }
}

impl RecoveredStream {
    fn load_into_memory(&mut self, disk: &dyn Disk) -> io::Result<()> {
        let mut memory = Store::in_memory();
        let (mut rounds, mut now) = (0, SteadyTime::ZERO);
        loop {
            match copy_next(self.state.store(), &mut memory, self.state.config().duplicate_window) {
                Ok(true) => rounds = 0,
                Ok(false) => break,
                Err(Wait) if rounds == ROUNDS_MAX => return Err(io::Error::other("its files cannot be read")),
                Err(Wait) => {
                    rounds += 1;
                    now += SECOND;
                    self.state.store_mut().run_reads(disk, now, CACHE_BYTES_MAX);
                }
            }
        }
        let totals = *self.state.store().totals();
        if memory.totals().messages != totals.messages {
            return Err(io::Error::other("some of its messages are damaged"));
        }
        memory.set_last(totals.last_seq, totals.last_time);
        self.import_files = Some(Box::new(self.state.replace_store(memory)));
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
    memory.reset_budget();
    memory.expire_ids(|_, time| time > stored.time - duplicate_window);
    Ok(true)
}

/// Takes an import's memory consumers off the disk, and its `files` if it is a memory stream, so that no restart brings
/// back their old state.
#[cold]
pub fn release(state: &mut StreamState, files: Option<Box<Store>>) {
    state.stop_logging_memory_consumers();
    if let Some(mut files) = files {
        let name = state.config().name.clone();
        state.store_mut().delegate(move |disk| {
            if !files.destroy_now(disk) {
                warn!("The files of the imported memory stream '{name}' remain, so a restart will serve them");
            }
        });
    }
}
