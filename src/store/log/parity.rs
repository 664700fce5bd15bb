//! A file of checksummed pages that survives one damaged or unreadable page in each 128 KiB.
//!
//! Pages lie in stripes of 32. A stripe's first page is the XOR of the others, checksums included, so a page that is
//! rebuilt from it can be verified.

use std::cell::Cell;
use std::io;

use crc32c::crc32c_append;

use crate::store::disk::READ_TRIES_MAX;
use crate::store::disk::{self, DiskFile};

const PAGE_BYTES: usize = 4096;
const CHECKSUM_BYTES: usize = 4;
const PAGE_DATA_BYTES: usize = PAGE_BYTES - CHECKSUM_BYTES;
const STRIPE_PAGES: usize = 32;
pub const STRIPE_DATA_BYTES: usize = (STRIPE_PAGES - 1) * PAGE_DATA_BYTES;

fn checksum(salt: u32, page: usize, data: &[u8]) -> [u8; CHECKSUM_BYTES] {
    crc32c_append(salt ^ page as u32, data).to_le_bytes()
}

fn xor_into(sum: &mut [u8], page: &[u8]) {
    for (sum, word) in sum.as_chunks_mut().0.iter_mut().zip(page.as_chunks().0) {
        *sum = (u128::from_ne_bytes(*sum) ^ u128::from_ne_bytes(*word)).to_ne_bytes();
    }
}

/// Writes one stripe. Only the last of a file may have less than [`STRIPE_DATA_BYTES`].
pub fn write_stripe(file: &dyn DiskFile, salt: u32, stripe: usize, data: &[u8]) -> io::Result<()> {
    let first = stripe * STRIPE_PAGES;
    let mut bytes = vec![0; (1 + data.len().div_ceil(PAGE_DATA_BYTES)) * PAGE_BYTES];
    let (parity, pages) = bytes.split_at_mut(PAGE_BYTES);
    for (number, (page, data)) in (first + 1..).zip(pages.chunks_mut(PAGE_BYTES).zip(data.chunks(PAGE_DATA_BYTES))) {
        let (room, rest) = page.split_at_mut(CHECKSUM_BYTES);
        rest[..data.len()].copy_from_slice(data);
        room.copy_from_slice(&checksum(salt, number, rest));
        xor_into(parity, page);
    }
    file.write((first * PAGE_BYTES) as u64, &bytes)
}

pub struct Pages {
    file: Box<dyn DiskFile>,
    salt: u32,
    /// The offset of the last page that had to be rebuilt.
    pub repaired_at: Cell<Option<u64>>,
}

/// A stripe as it is on the disk, with zeros for what is missing or unreadable.
struct Stripe {
    bytes: Vec<u8>,
    error: Option<io::Error>,
}

impl Pages {
    pub fn new(file: Box<dyn DiskFile>, salt: u32) -> Self {
        Self { file, salt, repaired_at: Cell::new(None) }
    }

    fn is_sound(&self, number: usize, page: &[u8]) -> bool {
        page[..CHECKSUM_BYTES] == checksum(self.salt, number, &page[CHECKSUM_BYTES..])
    }

    /// Returns `None` if damage has destroyed any of the data. An I/O error that parity cannot make up for is returned
    /// as an error, since it may be temporary.
    pub fn read(&self, start: usize, len: usize) -> io::Result<Option<Vec<u8>>> {
        let page_of = |at: usize| at / STRIPE_DATA_BYTES * STRIPE_PAGES + 1 + at % STRIPE_DATA_BYTES / PAGE_DATA_BYTES;
        let numbers = page_of(start)..page_of(start + len.max(1) - 1) + 1;
        let (mut bytes, mut data) = (vec![0; numbers.len() * PAGE_BYTES], Vec::with_capacity(len + 2 * PAGE_BYTES));
        match self.file.read((numbers.start * PAGE_BYTES) as u64, &mut bytes) {
            Err(error) if !disk::is_medium_error(&error) => return Err(error),
            _ => {}
        }
        for (number, page) in numbers.zip(bytes.chunks_mut(PAGE_BYTES)).filter(|it| it.0 % STRIPE_PAGES != 0) {
            if !self.is_sound(number, page) && !self.repair(number, page)? {
                return Ok(None);
            }
            data.extend_from_slice(&page[CHECKSUM_BYTES..]);
        }
        data.drain(..start % PAGE_DATA_BYTES);
        data.truncate(len);
        Ok(Some(data))
    }

    #[cold]
    fn repair(&self, number: usize, page: &mut [u8]) -> io::Result<bool> {
        if self.read_page(number, page).is_ok() && self.is_sound(number, page) {
            return Ok(true);
        }
        let Stripe { bytes, error } = self.stripe(number / STRIPE_PAGES)?;
        page.fill(0);
        let others = bytes.chunks(PAGE_BYTES).enumerate().filter(|(place, _)| *place != number % STRIPE_PAGES);
        others.for_each(|(_, other)| xor_into(page, other));
        if !self.is_sound(number, page) {
            return error.map_or(Ok(false), Err);
        }
        self.repaired_at.set(Some((number * PAGE_BYTES) as u64));
        Ok(true)
    }

    fn read_page(&self, number: usize, page: &mut [u8]) -> io::Result<usize> {
        let mut read = || self.file.read((number * PAGE_BYTES) as u64, page);
        (1..READ_TRIES_MAX).fold(read(), |got, _| got.or_else(|_| read()))
    }

    fn stripe(&self, stripe: usize) -> io::Result<Stripe> {
        let mut found = Stripe { bytes: vec![0; STRIPE_PAGES * PAGE_BYTES], error: None };
        for (number, page) in (stripe * STRIPE_PAGES..).zip(found.bytes.chunks_mut(PAGE_BYTES)) {
            match self.read_page(number, page) {
                Err(error) if disk::is_medium_error(&error) => {
                    page.fill(0);
                    found.error = Some(error);
                }
                read => _ = read?,
            }
        }
        Ok(found)
    }

    /// The offset of each page that is damaged, whether or not it can be rebuilt.
    pub fn damaged(&self) -> io::Result<Vec<u64>> {
        let (count, mut damaged) = (self.file.len()?.div_ceil(PAGE_BYTES as u64) as usize, Vec::new());
        for first in (0..count).step_by(STRIPE_PAGES) {
            let (mut bytes, before) = (self.stripe(first / STRIPE_PAGES)?.bytes, damaged.len());
            let (sum, pages) = bytes.split_at_mut(PAGE_BYTES);
            for (number, page) in (first + 1..count).zip(pages.chunks(PAGE_BYTES)) {
                xor_into(sum, page);
                damaged.extend((!self.is_sound(number, page)).then_some((number * PAGE_BYTES) as u64));
            }
            if damaged.len() == before && sum.iter().any(|&byte| byte != 0) {
                damaged.push((first * PAGE_BYTES) as u64);
            }
        }
        Ok(damaged)
    }
}
