//! A list of values in the order of their last use, for LRU eviction. Every operation takes constant time.

use std::cell::Cell;
use std::ops::{Index, IndexMut};

use slab::Slab;

struct Node<V> {
    value: V,
    older: Cell<Option<usize>>,
    newer: Cell<Option<usize>>,
}

/// A key is valid until its value is removed.
pub struct Recency<V> {
    nodes: Slab<Node<V>>,
    oldest: Cell<Option<usize>>,
    newest: Cell<Option<usize>>,
}

impl<V> Default for Recency<V> {
    fn default() -> Self {
        Self { nodes: Slab::new(), oldest: Cell::new(None), newest: Cell::new(None) }
    }
}

impl<V> Recency<V> {
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// The value that was used last, which the next use usually wants again.
    #[inline]
    pub fn newest(&self) -> Option<&V> {
        self.newest.get().map(|key| &self[key])
    }

    pub fn oldest_key(&self) -> Option<usize> {
        self.oldest.get()
    }

    pub fn key_after(&self, key: usize) -> Option<usize> {
        self.nodes[key].newer.get()
    }

    /// Adds a value as the most recently used, and returns its key.
    pub fn insert(&mut self, value: V) -> usize {
        let key = self.nodes.insert(Node { value, older: Cell::new(None), newer: Cell::new(None) });
        self.link(key);
        key
    }

    pub fn touch(&self, key: usize) -> &V {
        self.unlink(key);
        self.link(key);
        &self[key]
    }

    pub fn remove(&mut self, key: usize) -> V {
        self.unlink(key);
        self.nodes.remove(key).value
    }

    fn link(&self, key: usize) {
        let older = self.newest.replace(Some(key));
        older.map_or(&self.oldest, |older| &self.nodes[older].newer).set(Some(key));
        self.nodes[key].older.set(older);
    }

    fn unlink(&self, key: usize) {
        let (older, newer) = (self.nodes[key].older.take(), self.nodes[key].newer.take());
        older.map_or(&self.oldest, |older| &self.nodes[older].newer).set(newer);
        newer.map_or(&self.newest, |newer| &self.nodes[newer].older).set(older);
    }
}

impl<V> Index<usize> for Recency<V> {
    type Output = V;

    #[inline]
    fn index(&self, key: usize) -> &V {
        &self.nodes[key].value
    }
}

impl<V> IndexMut<usize> for Recency<V> {
    fn index_mut(&mut self, key: usize) -> &mut V {
        &mut self.nodes[key].value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_order_that_a_list_does() {
        let (mut rng, mut recency, mut list) = (fastrand::Rng::with_seed(1), Recency::default(), Vec::new());
        for value in 0..2000 {
            if rng.usize(..8) >= list.len() {
                list.push((recency.insert(value), value));
            } else {
                let (key, value) = list.remove(rng.usize(..list.len()));
                if rng.bool() {
                    list.push((key, *recency.touch(key)));
                } else {
                    assert_eq!(recency.remove(key), value);
                }
            }
            let keys = std::iter::successors(recency.oldest_key(), |&key| recency.key_after(key));
            assert_eq!(keys.map(|key| (key, recency[key])).collect::<Vec<_>>(), list);
            assert_eq!(recency.newest(), list.last().map(|(_, value)| value));
        }
    }
}
