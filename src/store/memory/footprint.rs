//! What a memory stream really takes of the process's memory. For small messages that is several times their size.

use crate::store::{Medium, Store};

impl Store {
    /// Its records, their index, its subjects and its ids, in constant time. It is 0 for a file stream.
    #[inline]
    pub fn memory_bytes(&self) -> u64 {
        let Medium::Memory(memory) = &self.medium else { return 0 };
        let tables = self.index.memory_bytes() + self.subjects.memory_bytes() + self.ids.memory_bytes();
        (memory.memory_bytes() + tables) as u64
    }
}
