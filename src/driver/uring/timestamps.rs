//! The message headers of receives that come with the kernel's timestamp.
//!
//! A multishot receive puts the timestamp at the start of each buffer. A single receive writes it to a slot here, so
//! these slots must outlive the ring's operations.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::time::Duration;

use io_uring::types::RecvMsgOut;

use crate::driver::net::socket::Control;

/// How many single receives can get a timestamp at once. Any further ones go without.
const SLOTS: usize = 32;

struct Slot {
    header: libc::msghdr,
    /// Only the slice's length matters, since the kernel picks the buffer.
    slice: libc::iovec,
    control: Control,
}

pub struct ReceiveTimestamps {
    multishot: Box<libc::msghdr>,
    /// For each slot, the tag of the receive that is using it.
    tags: [Option<u64>; SLOTS],
    slots: Box<[UnsafeCell<Slot>]>,
}

impl ReceiveTimestamps {
    pub fn new() -> Self {
        // SAFETY: both hold only integers and pointers, and all zeroes is a header with no address and no data.
        let (mut multishot, slot) = unsafe { (Box::new(std::mem::zeroed::<libc::msghdr>()), || std::mem::zeroed()) };
        multishot.msg_controllen = size_of::<Control>() as _;
        Self { multishot, tags: [None; SLOTS], slots: (0..SLOTS).map(|_| UnsafeCell::new(slot())).collect() }
    }

    pub fn multishot_header(&self) -> *const libc::msghdr {
        &raw const *self.multishot
    }

    /// The bytes that a multishot receive put into this buffer, and their timestamp.
    #[inline]
    pub fn unpack<'a>(&self, buffer: &'a [u8]) -> (&'a [u8], Option<Duration>) {
        let Ok(parts) = RecvMsgOut::parse(buffer, &self.multishot) else { return (&[], None) };
        (&buffer[buffer.len() - parts.payload_data().len()..], Control::parse(parts.control_data()))
    }

    /// Returns a header for one receive of up to `len` bytes. The kernel owns it until `take` is called with the same
    /// tag.
    pub fn lend(&mut self, tag: u64, len: usize) -> Option<*mut libc::msghdr> {
        let index = self.tags.iter().position(Option::is_none)?;
        self.tags[index] = Some(tag);
        let slot = self.slots[index].get();
        // SAFETY: the slot had no tag, so the kernel does not have it.
        unsafe {
            ((*slot).slice.iov_len, (*slot).control) = (len, Control::new());
            ((*slot).header.msg_iov, (*slot).header.msg_iovlen) = (&raw mut (*slot).slice, 1);
            (*slot).header.msg_control = (&raw mut (*slot).control).cast();
            (*slot).header.msg_controllen = size_of::<Control>() as _;
            Some(&raw mut (*slot).header)
        }
    }

    /// # Safety
    /// The single receive with this tag must have completed.
    pub unsafe fn take(&mut self, tag: u64) -> Option<Duration> {
        let index = self.tags.iter().position(|&lent| lent == Some(tag))?;
        self.tags[index] = None;
        // SAFETY: the caller's promise means that the kernel has let go of the slot.
        unsafe { (*self.slots[index].get()).control.timestamp() }
    }
}
