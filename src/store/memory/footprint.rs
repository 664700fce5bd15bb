//! The memory that a stream really uses, apart from caches. For a memory stream of small messages, that is several
//! times their size.

use crate::store::{Medium, Store};

impl Store {
    /// The memory used by the subjects and the ids, and in a memory stream by the records and their index. It takes
    /// constant time.
    #[inline]
    pub fn memory_bytes(&self) -> u64 {
        let messages = match &self.medium {
            Medium::Memory(memory) => memory.memory_bytes() + self.index.memory_bytes(),
            Medium::Files(_) => 0,
        };
        (messages + self.subjects.memory_bytes() + self.ids.memory_bytes()) as u64
    }
}
