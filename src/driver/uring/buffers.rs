//! A group of receive buffers that the kernel chooses from, so that an idle connection holds none.
#![allow(unsafe_code)]

use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::IoUring;
use io_uring::types::BufRingEntry;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

pub struct BufferGroup {
    /// The ring through which buffers are offered to the kernel.
    offers: Pages,
    buffers: Pages,
    buffer_bytes: usize,
    mask: u16,
    tail: u16,
    /// The buffers that the kernel does not have, most recently used last.
    spare: Vec<u16>,
}

impl BufferGroup {
    /// `count` must be a power of two. The group must be unregistered, or the ring idle, before this is dropped.
    pub fn register(uring: &IoUring, id: u16, count: usize, buffer_bytes: usize) -> io::Result<Self> {
        let (offers, buffers) = (Pages::new(count * size_of::<BufRingEntry>())?, Pages::new(count * buffer_bytes)?);
        let spare = (0..count as u16).collect();
        let group = Self { offers, buffers, buffer_bytes, mask: count as u16 - 1, tail: 0, spare };

        // SAFETY: the pages hold `count` entries, and the kernel pins them for as long as it uses them.
        unsafe {
            uring.submitter().register_buf_ring_with_flags(group.offers.start.as_ptr() as u64, count as u16, id, 0)?
        };
        Ok(group)
    }

    /// # Safety
    /// The kernel must have reported filling `len` bytes of this buffer, and that report must be used only once.
    #[inline]
    pub unsafe fn read(&mut self, buffer: u16, len: usize, read: impl FnOnce(&[u8])) {
        assert!(buffer <= self.mask && len <= self.buffer_bytes);
        // SAFETY: the range is inside the pages, and the kernel does not touch it until it is offered again.
        read(unsafe { std::slice::from_raw_parts(self.start_of(buffer), len) });
        self.spare.push(buffer);
    }

    /// Offers buffers until the kernel has `count`, or all of them. It uses them in the order offered, so offering no
    /// more than are needed keeps the same few in the cache.
    #[inline]
    pub fn offer_up_to(&mut self, count: usize) {
        while usize::from(self.mask) + 1 - self.spare.len() < count
            && let Some(buffer) = self.spare.pop()
        {
            self.offer(buffer);
        }
    }

    /// The first `bytes` of the buffers.
    pub fn memory(&self, bytes: usize) -> libc::iovec {
        libc::iovec { iov_base: self.start_of(0).cast(), iov_len: bytes.min(self.buffers.len) }
    }

    fn start_of(&self, buffer: u16) -> *mut u8 {
        self.buffers.start.as_ptr().wrapping_add(usize::from(buffer) * self.buffer_bytes)
    }

    #[inline]
    fn offer(&mut self, buffer: u16) {
        let entries = self.offers.start.as_ptr().cast::<BufRingEntry>();
        // SAFETY: the index is inside the ring. There are as many entries as buffers, so the one at the tail is not
        // among those on offer, and the kernel does not read it until the tail moves.
        let entry = unsafe { &mut *entries.add(usize::from(self.tail & self.mask)) };
        entry.set_addr(self.start_of(buffer) as u64);
        entry.set_len(self.buffer_bytes as u32);
        entry.set_bid(buffer);
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: the tail is an aligned `u16` in the first entry, which the kernel only reads, atomically.
        unsafe { AtomicU16::from_ptr(BufRingEntry::tail(entries).cast_mut()) }.store(self.tail, Ordering::Release);
    }
}

/// Zeroed, page-aligned memory that costs nothing until it is touched.
struct Pages {
    start: NonNull<u8>,
    len: usize,
}

impl Pages {
    fn new(len: usize) -> io::Result<Self> {
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start =
            unsafe { mmap_anonymous(ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)? };
        Ok(Self { start: NonNull::new(start.cast()).expect("a mapping is never at zero"), len })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows it.
        _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}
