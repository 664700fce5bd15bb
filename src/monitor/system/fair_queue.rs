//! Requests that wait, in a line for each account. The lines take turns, so that no account keeps another waiting long.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;

pub struct FairQueue<T> {
    /// None of them is empty.
    by_account: BTreeMap<String, VecDeque<T>>,
    last_served: String,
    len_max: usize,
}

impl<T> FairQueue<T> {
    pub fn new(len_max: usize) -> Self {
        Self { by_account: BTreeMap::new(), last_served: String::new(), len_max }
    }

    /// Returns false, and drops the request, if the account's line is full.
    pub fn join(&mut self, account: String, request: T) -> bool {
        let line = self.by_account.entry(account).or_default();
        (line.len() < self.len_max).then(|| line.push_back(request)).is_some()
    }

    pub fn serve(&mut self) -> Option<T> {
        let later = self.by_account.range::<str, _>((Bound::Excluded(&*self.last_served), Bound::Unbounded));
        self.last_served = later.chain(&self.by_account).next()?.0.clone();
        let line = self.by_account.get_mut(&self.last_served)?;
        let request = line.pop_front();
        if line.is_empty() {
            self.by_account.remove(&self.last_served);
        }
        request
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_line_neither_shuts_out_nor_holds_up_another() {
        let mut lines = FairQueue::new(3);
        let joined = [("A", 1), ("A", 2), ("A", 3), ("A", 4), ("B", 5)].map(|(name, it)| lines.join(name.into(), it));
        assert_eq!(joined, [true, true, true, false, true]);
        assert_eq!(std::iter::from_fn(|| lines.serve()).collect::<Vec<_>>(), [1, 5, 2, 3]);
    }
}
