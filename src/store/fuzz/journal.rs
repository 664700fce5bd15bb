//! The fuzz harness of journals and redo files.

use super::disk::MemoryDisk;
use super::{CHANGES_MAX, FOLDER, open, sample_for};
use crate::store::disk::{FileId, Folder, SegmentId};
use crate::store::journal::format::{self, Entry, Header, JournalId};
use crate::store::journal::{file, redo};
use crate::store::recovery::replay::replay_journals;

const ID: JournalId = JournalId(0x1234_5678_9abc_def0);

/// Returns the encoded entries of one write. They are the text itself, or one entry that carries it.
fn entries_from([kind, segment, page]: [u8; 3], text: &[u8]) -> Vec<u8> {
    if kind % 4 == 0 {
        return text.into();
    }
    let folder = Folder(FOLDER.0 + u64::from(kind % 4 == 1));
    let (file, mut entries) = (FileId { folder, segment: SegmentId::log((segment % 8).into()) }, Vec::new());
    Entry { file, offset: u32::from(page) * 512, bytes: text }.write(&mut entries);
    entries
}

/// Gives a sample stream a journal and a redo file with arbitrary content under valid checksums. Each write is three
/// numbers for its header, three for its entry, a length and that many bytes. The rest of the input ends the journal.
///
/// Asserts that a replay ends and removes the journal, and that the stream is then refused or read in order.
pub fn assert_journals_are_survived(mut input: &[u8]) {
    let (disk, mut journal) = (MemoryDisk::holding(sample_for(input).image.clone()), Vec::new());
    for _ in 0..CHANGES_MAX {
        let Some(&[number, synced_before, needed_from, kind, segment, page, len]) = input.split_off(..7) else { break };
        let text = input.split_off(..input.len().min(len.into())).expect("it is that long");
        let entries = entries_from([kind, segment, page], text);
        if kind >= 0xe0 {
            redo::write(&disk, FOLDER, &entries).expect("memory can be written");
            continue;
        }
        // A negative byte stands for a number near the largest.
        let [number, synced_before, needed_from] = [number, synced_before, needed_from].map(|it| it as i8 as u64);
        let start = journal.len();
        journal.resize(start + format::stored_len(entries.len()), 0);
        let header = Header { file_bytes: file::BYTES_MIN, number, synced_before, needed_from };
        format::encode(ID, header, &entries, &mut journal[start..]);
    }
    journal.extend_from_slice(input);
    disk.image().insert(ID.path(), journal);
    if replay_journals(&disk).is_ok() {
        assert!(!disk.image().contains_key(&ID.path()), "the journal would be replayed again");
        open(&disk);
    }
}
