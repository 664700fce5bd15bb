//! Reads the consumers' progress out of a snapshot, which says more of it than the API does, and skips all the rest.
//!
//! nats-server 2.15 puts the consumers first, so little of its snapshot is read. Earlier versions put them last.

use std::collections::BTreeMap;
use std::io::Read;

use super::{Fault, Item, RECORD_BYTES_MAX, Reader, store_files};
use crate::base::time::Timestamp;
use crate::jetstream::consumer::Progress;

const READ_BYTES: u64 = 64 << 10;
/// The format shows in the first frame that holds anything, and no frame is longer than this.
const BEGINNING_BYTES_MAX: usize = 17 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// A list of entries, as corelay and nats-server 2.15 write it.
    Entries,
    /// A tar file of the store's directory, as earlier versions of nats-server write it.
    StoreFiles,
}

pub struct ConsumerStates {
    pub format: Format,
    pub by_name: BTreeMap<String, Progress>,
}

impl ConsumerStates {
    /// It blocks. If `snapshot` fails, it counts as cut short.
    pub fn read(stream: &str, mut snapshot: impl Read, now: Timestamp) -> Result<Self, Fault> {
        let mut reader = Reader::new(stream.into(), RECORD_BYTES_MAX as usize, now);
        let mut by_name = BTreeMap::new();
        let mut beginning = Vec::new();
        let mut consumers_left = None;
        while consumers_left != Some(0) {
            let mut input = Vec::new();
            let is_last = !reader.has_more() && read_some(&mut snapshot, &mut input)? == 0;
            if consumers_left.is_none() {
                beginning.extend_from_slice(&input);
            }
            let items = match reader.step(&input, is_last) {
                Err(Fault::Tar) => {
                    let by_name = store_files::read_progress(beginning.chain(snapshot), now)?;
                    return Ok(Self { format: Format::StoreFiles, by_name });
                }
                _ if beginning.len() > BEGINNING_BYTES_MAX => return Err(Fault::Foreign),
                items => items?,
            };
            for item in items {
                match item {
                    Item::State(state) => consumers_left = Some(state.consumer_count),
                    Item::Consumer(consumer) => {
                        consumers_left = consumers_left.map(|left| left.saturating_sub(1));
                        by_name.insert(consumer.config().name.clone(), consumer.into_progress());
                    }
                    Item::End => consumers_left = Some(0),
                    _ => {}
                }
            }
        }
        Ok(Self { format: Format::Entries, by_name })
    }
}

/// Appends the next bytes, and returns how many. It is 0 only at the end.
pub(super) fn read_some(snapshot: impl Read, out: &mut Vec<u8>) -> Result<usize, Fault> {
    snapshot.take(READ_BYTES).read_to_end(out).map_err(|_| Fault::Cut)
}
