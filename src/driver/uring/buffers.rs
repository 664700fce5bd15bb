//! The groups of receive buffers that the kernel chooses from, so that an idle connection holds none.
//!
//! A group must be unregistered, or its ring idle, before it is dropped.
#![allow(unsafe_code)]

use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU16, Ordering};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use io_uring::IoUring;
use io_uring::types::BufRingEntry;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::driver::net::reads::{PADDING_BYTES_MAX, padding};

/// The two groups of receive buffers. The number is the group's id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Size {
    /// There are many of these, for connections that send a little at a time.
    Small = 0,
    /// There are a few of these, for connections that stream.
    Large = 1,
}

impl Size {
    pub const fn bytes(self) -> usize {
        [4 << 10, 512 << 10][self as usize]
    }

    /// The number of buffers in the group. It is a power of two.
    pub const fn count(self) -> usize {
        [512, 8][self as usize]
    }
}

/// The small buffers. The kernel has each of them, except while its bytes are being read.
pub struct SmallBuffers {
    buffer_ring: BufferRing,
    buffers: Pages,
}

impl SmallBuffers {
    const BYTES: usize = Size::Small.bytes();
    const COUNT: usize = Size::Small.count();

    pub fn register(uring: &IoUring) -> io::Result<Self> {
        let buffers = Pages::new(Self::COUNT * Self::BYTES)?;
        let mut group = Self { buffer_ring: BufferRing::register(uring, Size::Small)?, buffers };
        // SAFETY: each buffer is offered once, and lives as long as the group.
        (0..Self::COUNT as u16).for_each(|id| unsafe { group.buffer_ring.push(id, group.start_of(id)) });
        Ok(group)
    }

    /// # Safety
    /// The kernel must have reported filling `len` bytes of this buffer, and that report must be used only once.
    #[inline]
    pub unsafe fn read(&mut self, id: u16, len: usize, read: impl FnOnce(&[u8])) {
        assert!(usize::from(id) < Self::COUNT && len <= Self::BYTES);
        // SAFETY: the range is inside the pages, and the kernel does not touch it until it is offered again.
        read(unsafe { std::slice::from_raw_parts(self.start_of(id), len) });
        // SAFETY: the kernel has let go of this buffer, and so has `read`.
        unsafe { self.buffer_ring.push(id, self.start_of(id)) }
    }

    /// The first `bytes` of the buffers' memory.
    pub fn memory(&self, bytes: usize) -> libc::iovec {
        libc::iovec { iov_base: self.start_of(0).cast(), iov_len: bytes.min(self.buffers.len) }
    }

    fn start_of(&self, id: u16) -> *mut u8 {
        self.buffers.start.as_ptr().wrapping_add(usize::from(id) * Self::BYTES)
    }
}

/// The large buffers. They are reference-counted, so that a message can be sent from where it was received.
pub struct LargeBuffers {
    buffer_ring: BufferRing,
    /// The buffers, by id. Each is empty, and the kernel writes into its spare capacity, which is allocated when it is
    /// first offered.
    buffers: [BytesMut; Self::COUNT],
    /// The buffers that the kernel does not have, most recently used last.
    spare: Vec<u16>,
}

impl LargeBuffers {
    const CAPACITY: usize = PADDING_BYTES_MAX + Size::Large.bytes();
    const COUNT: usize = Size::Large.count();

    pub fn register(uring: &IoUring) -> io::Result<Self> {
        let buffer_ring = BufferRing::register(uring, Size::Large)?;
        Ok(Self { buffer_ring, buffers: Default::default(), spare: (0..Self::COUNT as u16).collect() })
    }

    /// # Safety
    /// The kernel must have reported filling `len` bytes of this buffer, and that report must be used only once.
    pub unsafe fn take(&mut self, id: u16, len: usize) -> Bytes {
        let buffer = &mut self.buffers[usize::from(id)];
        assert!(len <= buffer.capacity());
        // SAFETY: the kernel has written these bytes, and does not touch the buffer until it is offered again.
        unsafe { buffer.set_len(len) };
        self.spare.push(id);
        buffer.split().freeze()
    }

    /// Offers buffers until the kernel has `count`, or all of them. The kernel uses them in the order offered, so
    /// offering no more than are needed keeps the same few in the cache. A buffer that is still referenced is replaced
    /// by a new one.
    pub fn offer_up_to(&mut self, count: usize) {
        while Self::COUNT - self.spare.len() < count
            && let Some(id) = self.spare.pop()
        {
            let buffer = &mut self.buffers[usize::from(id)];
            if !buffer.try_reclaim(Self::CAPACITY) {
                *buffer = BytesMut::with_capacity(Self::CAPACITY);
            }
            buffer.put_bytes(0, padding(buffer.as_ptr()));
            buffer.advance(buffer.len());
            // SAFETY: it was spare, its capacity is long enough and ours alone, and only `take` touches it next.
            unsafe { self.buffer_ring.push(id, buffer.spare_capacity_mut().as_mut_ptr().cast()) }
        }
    }
}

/// The ring through which a group's buffers are offered to the kernel.
struct BufferRing {
    entries: Pages,
    size: Size,
    tail: u16,
}

impl BufferRing {
    fn register(uring: &IoUring, size: Size) -> io::Result<Self> {
        let entries = Pages::new(size.count() * size_of::<BufRingEntry>())?;
        let (address, count) = (entries.start.as_ptr() as u64, size.count() as u16);
        // SAFETY: the pages hold `count` entries, and the kernel pins them for as long as it uses them.
        unsafe { uring.submitter().register_buf_ring_with_flags(address, count, size as u16, 0)? };
        Ok(Self { entries, size, tail: 0 })
    }

    /// # Safety
    /// The buffer must not be on offer already. It must have the group's size, and be the kernel's to write until a
    /// completion names it.
    #[inline]
    unsafe fn push(&mut self, id: u16, start: *mut u8) {
        let entries = self.entries.start.as_ptr().cast::<BufRingEntry>();
        // SAFETY: the index is inside the ring. There are as many entries as buffers, so the one at the tail is not
        // among those on offer, and the kernel does not read it until the tail moves.
        let entry = unsafe { &mut *entries.add(usize::from(self.tail) & (self.size.count() - 1)) };
        entry.set_addr(start as u64);
        entry.set_len(self.size.bytes() as u32);
        entry.set_bid(id);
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
