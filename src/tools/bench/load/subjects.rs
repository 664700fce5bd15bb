//! One publisher's subjects, the subscriptions on them, and so what each subscriber must receive.
//!
//! Message `n` goes to subject `n % count`. Subjects and sids have a fixed width, so all frames of a connection have
//! one length, and can be patched and checked at fixed offsets.

use std::io::Write;

use super::body::Body;

/// Subjects share this many parents when no wildcards set the number.
const GROUPS_DEFAULT: usize = 100;

/// Byte strings of one length, end to end.
pub struct Rows {
    pub bytes: Vec<u8>,
    pub width: usize,
}

impl Rows {
    fn build(count: usize, write_row: impl Fn(&mut Vec<u8>, usize)) -> Self {
        let mut bytes = Vec::new();
        (0..count).for_each(|index| write_row(&mut bytes, index));
        assert_eq!(bytes.len() % count, 0, "rows have one width");
        Self { width: bytes.len() / count, bytes }
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> &[u8] {
        &self.bytes[index * self.width..][..self.width]
    }

    pub fn count(&self) -> usize {
        self.bytes.len() / self.width
    }

    pub fn prefixed(&self, prefix: &[u8]) -> Self {
        Self::build(self.count(), |row, index| row.extend(prefix.iter().chain(self.get(index))))
    }
}

/// The subscriptions of one connection, and the messages that they bring.
pub struct Interest {
    /// The SUB operations.
    pub subscribe: Vec<u8>,
    /// The MSG line of each message that arrives in one rotation of the subjects.
    pub lines: Rows,
    /// From one of those messages' sequence number to the next.
    pub stride: u64,
    /// From the last of a rotation to the first of the next.
    pub wrap_stride: u64,
}

impl Interest {
    /// The SUB operations of a member of this queue group.
    pub fn subscribe_in(&self, queue: &str) -> Vec<u8> {
        let mut subscribe = Vec::new();
        for line in self.subscribe.split_inclusive(|&byte| byte == b'\n') {
            let (filter, sid) = line.split_at(memchr::memrchr(b' ', line).expect("a sid follows the filter"));
            [filter, b" ", queue.as_bytes(), sid].into_iter().for_each(|part| subscribe.extend_from_slice(part));
        }
        subscribe
    }

    /// The MSG line of message `seq`, if these subscriptions bring it.
    pub fn line_of(&self, seq: u64) -> Option<&[u8]> {
        let place = seq % (self.last_place() + self.wrap_stride);
        (place.is_multiple_of(self.stride) && place <= self.last_place())
            .then(|| self.lines.get((place / self.stride) as usize))
    }

    /// The next message that they bring after `seq`, which is one of them.
    pub fn following(&self, seq: u64) -> u64 {
        let is_last = seq % (self.last_place() + self.wrap_stride) == self.last_place();
        seq + if is_last { self.wrap_stride } else { self.stride }
    }

    /// Where in the rotation the last of their messages is.
    fn last_place(&self) -> u64 {
        (self.lines.count() as u64 - 1) * self.stride
    }
}

pub struct Subjects {
    root: String,
    groups: usize,
    pub names: Rows,
}

impl Subjects {
    /// `ROOT` itself for a lone literal subject, and otherwise `ROOT.GROUP.INDEX`, with a group for each wildcard.
    pub fn new(root: String, count: usize, wildcards: usize) -> Self {
        let groups = if wildcards > 0 { wildcards } else { GROUPS_DEFAULT.min(count) };
        let names = Rows::build(count, |row, index| {
            row.extend_from_slice(root.as_bytes());
            if count > 1 || wildcards > 0 {
                push_token(row, group_of(index, groups), groups);
                push_token(row, index, count);
            }
        });
        Self { root, groups, names }
    }

    /// `ROOT.keyINDEX`, as the keys of a bucket.
    pub fn keys(root: &str, count: usize) -> Rows {
        let width = digits_for(count);
        Rows::build(count, |row, index| write!(row, "{root}.key{index:0width$}").expect("a Vec takes every write"))
    }

    /// Literal subscriptions on `count` of the subjects, spread evenly through the rotation.
    pub fn literals(&self, count: usize, body: &Body) -> Interest {
        let stride = self.names.count() / count;
        let mut subscribe = Vec::new();
        for index in 0..count {
            push_sub(&mut subscribe, self.names.get(index * stride), sid(index, count));
        }
        let lines = Rows::build(count, |row, index| {
            body.push_delivery_line(row, self.names.get(index * stride), sid(index, count));
        });
        let wrap_stride = self.names.count() - (count - 1) * stride;
        Interest { subscribe, lines, stride: stride as u64, wrap_stride: wrap_stride as u64 }
    }

    /// `ROOT.GROUP.*` for each group, so that every subject matches exactly one subscription.
    pub fn wildcards(&self, body: &Body) -> Interest {
        let mut subscribe = Vec::new();
        for group in 0..self.groups {
            let mut filter = self.root.clone().into_bytes();
            push_token(&mut filter, group, self.groups);
            filter.extend_from_slice(b".*");
            push_sub(&mut subscribe, &filter, sid(group, self.groups));
        }
        let lines = Rows::build(self.names.count(), |row, index| {
            let sid = sid(group_of(index, self.groups), self.groups);
            body.push_delivery_line(row, self.names.get(index), sid);
        });
        Interest { subscribe, lines, stride: 1, wrap_stride: 1 }
    }
}

/// Neighbours fall in different groups, and the diagonal keeps every tenth subject from falling in a tenth of them.
fn group_of(index: usize, groups: usize) -> usize {
    (index + index / groups) % groups
}

/// The first run of `count` numbers that all have the same number of digits.
fn sid(index: usize, count: usize) -> usize {
    let mut first = 1;
    while 9 * first < count {
        first *= 10;
    }
    first + index
}

fn digits_for(count: usize) -> usize {
    (count - 1).max(1).ilog10() as usize + 1
}

fn push_token(subject: &mut Vec<u8>, index: usize, count: usize) {
    let width = digits_for(count);
    write!(subject, ".{index:0width$}").expect("a Vec takes every write");
}

fn push_sub(out: &mut Vec<u8>, subject: &[u8], sid: usize) {
    out.extend_from_slice(b"SUB ");
    out.extend_from_slice(subject);
    write!(out, " {sid}\r\n").expect("a Vec takes every write");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn literals_are_spread_through_the_rotation() {
        let interest = Subjects::new("b".into(), 11, 2).literals(3, &Body::plain(16));
        assert_eq!(interest.subscribe, b"SUB b.0.00 1\r\nSUB b.0.03 2\r\nSUB b.1.06 3\r\n");
        assert_eq!(interest.lines.get(2), b"MSG b.1.06 3 16\r\n");
        assert_eq!((interest.stride, interest.wrap_stride), (3, 5));
        assert_eq!(interest.subscribe_in("q"), b"SUB b.0.00 q 1\r\nSUB b.0.03 q 2\r\nSUB b.1.06 q 3\r\n");
        let brought: Vec<_> = (0..22).filter(|&seq| interest.line_of(seq).is_some()).collect();
        assert_eq!((&brought[..], interest.line_of(17)), (&[0, 3, 6, 11, 14, 17][..], Some(interest.lines.get(2))));
        assert!(brought.windows(2).all(|pair| interest.following(pair[0]) == pair[1]));
    }

    #[test]
    fn each_subject_arrives_on_its_groups_wildcard() {
        let interest = Subjects::new("b".into(), 3, 2).wildcards(&Body::plain(16));
        assert_eq!(interest.subscribe, b"SUB b.0.* 1\r\nSUB b.1.* 2\r\n");
        assert_eq!(interest.lines.bytes, b"MSG b.0.0 1 16\r\nMSG b.1.1 2 16\r\nMSG b.1.2 2 16\r\n");
    }

    #[test]
    fn sids_have_one_width() {
        for count in [1, 9, 10, 90, 91, 10_000, 1_000_000] {
            assert_eq!(sid(0, count).ilog10(), sid(count - 1, count).ilog10());
        }
    }
}
