//! Shows that each message arrived exactly once where they may arrive in any order: the replies to one requester, or
//! what the members of a queue group share.

use std::sync::{Arc, Mutex};

use super::Fault;

/// A bit for each message from the oldest that is awaited.
pub struct Receipts {
    oldest: u64,
    /// A ring.
    words: Box<[u64]>,
}

impl Receipts {
    /// The sender stays fewer than `window` numbers ahead of the oldest message that is awaited.
    pub fn new(first: u64, window: u64) -> Self {
        Self { oldest: first, words: vec![0; window.div_ceil(64).next_power_of_two() as usize].into() }
    }

    pub fn oldest_awaited(&self) -> u64 {
        self.oldest
    }

    /// `following` gives the number of the message that comes after one.
    pub fn record(&mut self, seq: u64, following: impl Fn(u64) -> u64) -> Result<(), Fault> {
        let expected = self.oldest;
        if seq >= expected + 64 * self.words.len() as u64 {
            return Err(Fault::Gap { expected, got: seq });
        }
        if seq < expected || self.replace(seq, true) {
            return Err(Fault::Duplicate { expected, got: seq });
        }
        while self.replace(self.oldest, false) {
            self.oldest = following(self.oldest);
        }
        Ok(())
    }

    fn replace(&mut self, seq: u64, has_arrived: bool) -> bool {
        let (word, bit) = (&mut self.words[(seq / 64) as usize & (self.words.len() - 1)], 1 << (seq % 64));
        let had_arrived = *word & bit != 0;
        *word = if has_arrived { *word | bit } else { *word & !bit };
        had_arrived
    }
}

/// One member's hold on its group's receipts. Members may be on different threads, and lock once for each read.
#[derive(Clone)]
pub struct Membership {
    receipts: Arc<Mutex<Receipts>>,
    /// What this read has brought.
    taken: Vec<u64>,
    last: Option<u64>,
}

impl Membership {
    /// The first member. Its clones are the others.
    pub fn new(receipts: Receipts) -> Self {
        Self { receipts: Arc::new(Mutex::new(receipts)), taken: Vec::new(), last: None }
    }

    /// A member gets only some of the messages, but those in order.
    pub fn take(&mut self, seq: u64) -> Result<(), Fault> {
        match self.last.replace(seq) {
            Some(last) if last == seq => Err(Fault::Duplicate { expected: seq + 1, got: seq }),
            Some(last) if last > seq => Err(Fault::Overtaken { seq, by: last }),
            _ => {
                self.taken.push(seq);
                Ok(())
            }
        }
    }

    /// Enters what this read has brought, and tells `report` the oldest message that the group still awaits. Members'
    /// reports come in order.
    pub fn end_read(&mut self, following: impl Fn(u64) -> u64, report: impl FnOnce(u64)) -> Result<(), Fault> {
        let mut receipts = self.receipts.lock().expect("a panic ends the process");
        self.taken.drain(..).try_for_each(|seq| receipts.record(seq, &following))?;
        report(receipts.oldest_awaited());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_order_within_the_window_is_accepted_once() {
        let (mut receipts, mut random) = (Receipts::new(0, 100), fastrand::Rng::with_seed(1));
        for round in 0..20 {
            let mut seqs: Vec<u64> = (100 * round..100 * (round + 1)).step_by(2).collect();
            random.shuffle(&mut seqs);
            for seq in seqs {
                receipts.record(seq, |seq| seq + 2).unwrap();
                assert!(matches!(receipts.record(seq, |seq| seq + 2), Err(Fault::Duplicate { .. })));
            }
            assert_eq!(receipts.oldest_awaited(), 100 * (round + 1));
        }
        assert!(matches!(receipts.record(2128, |seq| seq + 2), Err(Fault::Gap { expected: 2000, .. })));
    }

    #[test]
    fn a_message_goes_to_one_member_and_each_member_gets_its_own_in_order() {
        let mut one = Membership::new(Receipts::new(0, 10));
        let mut other = one.clone();
        let read = |member: &mut Membership, seqs: &[u64]| {
            let mut oldest = 0;
            seqs.iter().try_for_each(|&seq| member.take(seq))?;
            member.end_read(|seq| seq + 1, |seq| oldest = seq).map(|()| oldest)
        };
        assert_eq!((read(&mut one, &[1, 3]).unwrap(), read(&mut other, &[0]).unwrap()), (0, 2));
        assert!(matches!(read(&mut other, &[3]), Err(Fault::Duplicate { got: 3, .. })));
        assert!(matches!(read(&mut one, &[2]), Err(Fault::Overtaken { seq: 2, by: 3 })));
    }
}
