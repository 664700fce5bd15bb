//! The memory that a memory stream really uses. For small messages, that is several times their size.

use crate::store::{Medium, Store};

impl Store {
    /// The memory used by the records, their index, the subjects and the ids. It takes constant time, and is 0 for a
    /// file stream.
    #[inline]
    pub fn memory_bytes(&self) -> u64 {
        let Medium::Memory(memory) = &self.medium else { return 0 };
        let tables = self.index.memory_bytes() + self.subjects.memory_bytes() + self.ids.memory_bytes();
        (memory.memory_bytes() + tables) as u64
    }
}
