//! The children of a trie's node that start with a literal token, by its hash. No change rehashes more than a few
//! thousand of them, however many there are.

use hashbrown::HashTable;

use crate::base::short_hash::ShortHash;

/// One table holds up to this many. More are spread over `PARTS` tables.
const UNDIVIDED_MAX: usize = 3500;
const PARTS: usize = 256;

type Table = HashTable<(ShortHash, u32)>;

#[derive(Default)]
pub struct Literals {
    undivided: Table,
    parts: Option<Box<[Table; PARTS]>>,
    len: usize,
}

impl Literals {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// A table picks buckets by the lowest bits, and tags them with the highest. So a part goes by a mix of all.
    #[inline(always)]
    fn part_index(hash: ShortHash) -> usize {
        (hash.wide().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as usize
    }

    /// The table that has the children with this hash.
    #[inline(always)]
    pub fn part(&self, hash: ShortHash) -> &Table {
        self.parts.as_ref().map_or(&self.undivided, |parts| &parts[Self::part_index(hash)])
    }

    fn part_mut(&mut self, hash: ShortHash) -> &mut Table {
        self.parts.as_mut().map_or(&mut self.undivided, |parts| &mut parts[Self::part_index(hash)])
    }

    pub fn iter(&self) -> impl Iterator<Item = &(ShortHash, u32)> {
        self.undivided.iter().chain(self.parts.iter().flat_map(|parts| parts.iter().flatten()))
    }

    fn put(&mut self, entry: (ShortHash, u32)) {
        self.part_mut(entry.0).insert_unique(entry.0.wide(), entry, |entry| entry.0.wide());
    }

    pub fn insert(&mut self, hash: ShortHash, id: u32) {
        if self.undivided.len() == UNDIVIDED_MAX {
            self.parts = Some(Box::new(std::array::from_fn(|_| Table::new())));
            std::mem::take(&mut self.undivided).into_iter().for_each(|entry| self.put(entry));
        }
        self.put((hash, id));
        self.len += 1;
    }

    pub fn remove(&mut self, hash: ShortHash, id: u32) {
        let part = self.part_mut(hash);
        part.find_entry(hash.wide(), |entry| entry.1 == id).expect("a node is in its parent").remove();
        if part.capacity() > 16 + 8 * part.len() {
            part.shrink_to(2 * part.len(), |entry| entry.0.wide());
        }
        self.len -= 1;
        if let Some(parts) = self.parts.take_if(|_| self.len < UNDIVIDED_MAX / 8) {
            parts.into_iter().flatten().for_each(|entry| self.put(entry));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn children_are_found_while_the_table_divides_and_joins() {
        let (hasher, mut literals) = (foldhash::fast::RandomState::default(), Literals::default());
        let hash = |id: u32| ShortHash::of(&id.to_le_bytes(), &hasher);
        let has = |literals: &Literals, id| literals.part(hash(id)).find(hash(id).wide(), |it| it.1 == id).is_some();
        (0..20_000).for_each(|id| literals.insert(hash(id), id));
        assert!((0..20_000).all(|id| has(&literals, id) && literals.part(hash(id)).len() < 200));
        (100..20_000).for_each(|id| literals.remove(hash(id), id));
        assert!((0..200).all(|id| has(&literals, id) == (id < 100)));
        assert_eq!((literals.len(), literals.iter().count(), literals.parts.is_none()), (100, 100, true));
    }
}
