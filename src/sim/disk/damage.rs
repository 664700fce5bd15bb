//! Flips one bit of synced data and says what it hit, and finds the places between records at which a write can tear.
//!
//! It knows a segment's layout, and uses none of the store's code.

use fastrand::Rng;

use super::tree::Tree;

const SEGMENT_HEADER_BYTES: usize = 32;
const RECORD_HEADER_BYTES: usize = 16;
/// With the fixed fields of a message.
const MESSAGE_HEADER_BYTES: usize = 44;
const KIND_MESSAGE: u8 = 1;
const KIND_INDEX: u8 = 3;
const KIND_ID: u8 = 7;
const KIND_LAST: u8 = 10;

/// A message as it was before a bit of its record was flipped.
#[derive(Debug, Clone)]
pub struct DamagedMessage {
    pub seq: u64,
    pub subject: String,
    pub headers: String,
    pub payload: Vec<u8>,
}

impl DamagedMessage {
    fn read(record: &[u8]) -> Option<Self> {
        let (fields, content) = record.split_at_checked(MESSAGE_HEADER_BYTES)?;
        let len_at = |offset: usize| usize::from(u16::from_le_bytes([fields[offset], fields[offset + 1]]));
        let (subject, rest) = content.split_at_checked(len_at(36))?;
        let (headers, payload) = rest.split_at_checked(len_at(38))?;
        let [subject, headers] = [subject, headers].map(|text| String::from_utf8_lossy(text).into_owned());
        let seq = u64::from_le_bytes(*fields[RECORD_HEADER_BYTES..].first_chunk()?);
        Some(Self { seq, subject, headers, payload: payload.into() })
    }
}

pub enum Hit {
    Checkpoint,
    Message(DamagedMessage),
    Index,
    /// The id of a message that has no record.
    Id,
    OtherRecord,
    /// Of a compressed pack, whose parity makes up for it.
    Page,
    /// One copy of a write.
    Journal,
}

impl Hit {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Checkpoint => "flipped bits in checkpoints",
            Self::Message(_) => "flipped bits in messages",
            Self::Page => "flipped bits in compressed packs",
            Self::Journal => "flipped bits in journals",
            Self::Index => "flipped bits in indexes",
            Self::Id | Self::OtherRecord => "flipped bits in other records",
        }
    }
}

pub fn is_journal(name: &str) -> bool {
    name.starts_with("journal-") && !name.ends_with(".tmp")
}

/// The kind, offset and length of each record from `at` on.
fn records(data: &[u8], mut at: usize) -> impl Iterator<Item = (u8, usize, usize)> {
    std::iter::from_fn(move || {
        let header = data.get(at..at + RECORD_HEADER_BYTES).filter(|header| (1..=KIND_LAST).contains(&header[12]))?;
        let len = RECORD_HEADER_BYTES + u32::from_le_bytes(*header[8..].first_chunk()?) as usize;
        data.get(at..at + len)?;
        at += len;
        Some((header[12], at - len, len))
    })
}

/// Where each record of an append to a log ends.
pub fn record_ends(bytes: &[u8]) -> impl Iterator<Item = usize> {
    records(bytes, 0).map(|(_, start, len)| start + len)
}

/// A file is hit once at most, because the store keeps two copies of what matters and no more.
pub fn flip_bit(tree: &mut Tree, rng: &mut Rng) -> Option<Hit> {
    let mut files = tree.named_files();
    files.retain(|(name, _)| {
        *name == "checkpoint" || name.ends_with(".log") || name.ends_with("pack") || is_journal(name)
    });
    let (name, inode) = rng.choice(files)?;
    let file = Some(tree.file(inode)).filter(|file| !file.has_flipped_bit && !file.data.is_empty())?;
    let (hit, offset) = if name == "checkpoint" {
        // Most of a small checkpoint is padding.
        let half = file.data.len().div_ceil(2);
        let within = if rng.bool() { half } else { half.min(400) };
        (Hit::Checkpoint, (half * rng.usize(..2) + rng.usize(..within)).min(file.data.len() - 1))
    } else if is_journal(name) {
        // Most of a journal is zeros, and most of a write is padding.
        let pages: Vec<_> = (0..file.data.len()).step_by(4096).filter(|&at| file.data[at] != 0).collect();
        let offset = rng.choice(pages)? + rng.usize(..200);
        (Hit::Journal, Some(offset).filter(|&offset| offset < file.data.len() && file.is_synced_at(offset))?)
    } else if name.ends_with(".zpack") {
        (Hit::Page, Some(rng.usize(..file.data.len())).filter(|&offset| file.is_synced_at(offset))?)
    } else {
        // The kind is chosen first, or rare kinds would hardly ever be hit.
        let mut records: Vec<_> = records(&file.data, SEGMENT_HEADER_BYTES).collect();
        let wanted = rng.u8(1..=KIND_LAST);
        if records.iter().any(|record| record.0 == wanted) {
            records.retain(|record| record.0 == wanted);
        }
        let (kind, start, len) = rng.choice(records)?;
        if !(start..start + len).all(|offset| file.is_synced_at(offset)) {
            return None;
        }
        let hit = match kind {
            KIND_MESSAGE => Hit::Message(DamagedMessage::read(&file.data[start..start + len])?),
            KIND_INDEX => Hit::Index,
            KIND_ID => Hit::Id,
            _ => Hit::OtherRecord,
        };
        let within = if rng.u8(..4) == 0 { RECORD_HEADER_BYTES } else { len };
        (hit, start + rng.usize(..within))
    };
    let file = tree.file_mut(inode);
    file.data[offset] ^= 1 << rng.u8(..8);
    file.has_flipped_bit = true;
    Some(hit)
}
