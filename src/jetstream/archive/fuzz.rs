//! What the fuzzer runs on the reader of archives.

use super::frames::{self, Channel};
use super::{Entry, Fault, Item, Reader};
use crate::base::time::Timestamp;

/// Pieces of an archive: each a kind, a length and that many bytes. Two kinds in three get a frame and a valid checksum.
///
/// It is refused or read, the same however it is cut into chunks, and its messages are whole and in order.
pub fn assert_archives_are_read_soundly(mut input: &[u8]) {
    let mut archive = frames::START.to_vec();
    while let [kind, len, rest @ ..] = input {
        let (piece, after) = rest.split_at(rest.len().min((*len).into()));
        match kind % 3 {
            0 => frames::write(&mut archive, Channel::Entries, piece),
            1 => frames::write(&mut archive, Channel::Extras, piece),
            _ => archive.extend_from_slice(piece),
        }
        input = after;
    }
    assert_eq!(read(&archive, 7), read(&archive, usize::MAX));
}

/// Each message's sequence and payload.
pub(super) fn read(archive: &[u8], chunk_bytes: usize) -> Result<Vec<(u64, Vec<u8>)>, Fault> {
    let (mut reader, mut items) = (Reader::new("S".into(), 1 << 20, Timestamp(1)), Vec::new());
    for chunk in archive.chunks(chunk_bytes) {
        items.extend(reader.step(chunk, false)?);
    }
    while !matches!(items.last(), Some(Item::End)) {
        items.extend(reader.step(b"", true)?);
    }
    let mut messages = Vec::new();
    for item in items {
        let Item::Messages(bytes) = item else { continue };
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let (entry, after) = Entry::read(rest).expect("it holds whole entries");
            messages.push((entry.seq.0, entry.content.payload.to_vec()));
            rest = after;
        }
    }
    assert!(messages.is_sorted_by(|one, next| one.0 < next.0));
    Ok(messages)
}
