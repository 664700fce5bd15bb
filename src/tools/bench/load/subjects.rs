//! One publisher's subjects, the subscriptions on them, and so what each subscriber must receive.
//!
//! Message `n` goes to subject `n % count`. Subjects and sids have a fixed width, so all frames of a connection have
//! one length, and can be patched and checked at fixed offsets.

use std::io::Write;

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
    pub fn literals(&self, count: usize, size: usize) -> Interest {
        let stride = self.names.count() / count;
        let mut subscribe = Vec::new();
        for index in 0..count {
            push_op(&mut subscribe, "SUB", self.names.get(index * stride), format_args!("{}", sid(index, count)));
        }
        let lines = Rows::build(count, |row, index| {
            push_op(row, "MSG", self.names.get(index * stride), format_args!("{} {size}", sid(index, count)));
        });
        let wrap_stride = self.names.count() - (count - 1) * stride;
        Interest { subscribe, lines, stride: stride as u64, wrap_stride: wrap_stride as u64 }
    }

    /// `ROOT.GROUP.*` for each group, so that every subject matches exactly one subscription.
    pub fn wildcards(&self, size: usize) -> Interest {
        let mut subscribe = Vec::new();
        for group in 0..self.groups {
            let mut filter = self.root.clone().into_bytes();
            push_token(&mut filter, group, self.groups);
            filter.extend_from_slice(b".*");
            push_op(&mut subscribe, "SUB", &filter, format_args!("{}", sid(group, self.groups)));
        }
        let lines = Rows::build(self.names.count(), |row, index| {
            let sid = sid(group_of(index, self.groups), self.groups);
            push_op(row, "MSG", self.names.get(index), format_args!("{sid} {size}"));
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

fn push_op(out: &mut Vec<u8>, name: &str, subject: &[u8], rest: std::fmt::Arguments) {
    out.extend_from_slice(name.as_bytes());
    out.push(b' ');
    out.extend_from_slice(subject);
    write!(out, " {rest}\r\n").expect("a Vec takes every write");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn literals_are_spread_through_the_rotation() {
        let interest = Subjects::new("b".into(), 11, 2).literals(3, 16);
        assert_eq!(interest.subscribe, b"SUB b.0.00 1\r\nSUB b.0.03 2\r\nSUB b.1.06 3\r\n");
        assert_eq!(interest.lines.get(2), b"MSG b.1.06 3 16\r\n");
        assert_eq!((interest.stride, interest.wrap_stride), (3, 5));
    }

    #[test]
    fn each_subject_arrives_on_its_groups_wildcard() {
        let interest = Subjects::new("b".into(), 3, 2).wildcards(16);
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
