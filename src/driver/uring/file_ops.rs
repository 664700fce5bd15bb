//! Appends and reads on a shard's ring. Each owns its buffer and its descriptor until the kernel has finished with both.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsRawFd;

use io_uring::opcode;
use io_uring::squeue::Flags;
use io_uring::types::{Fd, FsyncFlags};
use slab::Slab;

use super::ring::Ring;
use crate::driver::files::Attempt;
use crate::driver::files::workers::RequestContext;
use crate::store::{AppendError, Completion, Request};

/// Marks the completion of a file operation. The rest of the tag is the operation's key, and a bit for its sync.
pub const FILE_TAG: u64 = 1 << 61;
/// The kernel runs an operation inline if it can do so without blocking. A larger copy would make the turn long, so it
/// is forced to run asynchronously.
const INLINE_BYTES_MAX: usize = 256 << 10;

struct Op {
    context: RequestContext,
    request: Request,
    /// The write or read transferred all of its bytes.
    is_whole: bool,
    sync: io::Result<()>,
    completions_left: u8,
}

#[derive(Default)]
pub struct FileOps {
    ops: Slab<Op>,
    done: VecDeque<(RequestContext, Attempt)>,
}

impl FileOps {
    /// Submits an append or a read of an open file. Returns any other request.
    pub fn start(
        &mut self,
        ring: &mut Ring,
        context: RequestContext,
        mut request: Request,
    ) -> Option<(RequestContext, Request)> {
        let Some(file) = context.file.as_ref().map(|(_, file)| Fd(file.as_raw_fd())) else {
            return Some((context, request));
        };
        let tag = FILE_TAG | (self.ops.vacant_key() as u64) << 1;
        let (transfer, len, is_synced) = match &mut request {
            Request::Append(append) => {
                let write = opcode::Write::new(file, append.bytes.as_ptr(), append.bytes.len() as u32);
                (write.offset(append.offset.into()).build(), append.bytes.len(), append.is_synced)
            }
            Request::Read(read) => {
                let entry = opcode::Read::new(file, read.buffer.as_mut_ptr(), read.buffer.len() as u32);
                (entry.offset(read.offset.into()).build(), read.buffer.len(), false)
            }
            _ => return Some((context, request)),
        };
        let place = if len > INLINE_BYTES_MAX { Flags::ASYNC } else { Flags::empty() };
        let link = if is_synced { Flags::IO_LINK } else { Flags::empty() };
        let sync = opcode::Fsync::new(file).flags(FsyncFlags::DATASYNC).build().user_data(tag | 1);
        let entries = [transfer.flags(place | link).user_data(tag), sync];
        let completions_left = 1 + u8::from(is_synced);
        self.ops.insert(Op { context, request, is_whole: false, sync: Ok(()), completions_left });
        // SAFETY: the buffer is on the heap, so moving its owner into `ops` left it in place. It stays there with the
        // descriptor, untouched, until `complete` has seen every entry's completion, and `drop` leaks it before that.
        unsafe { ring.push_together(&entries[..completions_left.into()]) };
        None
    }

    pub fn complete(&mut self, tag: u64, result: io::Result<usize>) {
        let key = ((tag & !FILE_TAG) >> 1) as usize;
        let op = &mut self.ops[key];
        match &op.request {
            _ if tag & 1 != 0 => op.sync = result.map(drop),
            Request::Append(append) => op.is_whole = result.ok() == Some(append.bytes.len()),
            Request::Read(read) => op.is_whole = result.ok() == Some(read.buffer.len()),
            _ => unreachable!("only these are started"),
        }
        op.completions_left -= 1;
        if op.completions_left == 0 {
            let Op { context, request, is_whole, sync, .. } = self.ops.remove(key);
            // A sync that was cancelled never ran, so running it now hides no failure.
            let was_cancelled = sync.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ECANCELED));
            let attempt = match request {
                Request::Read(read) if is_whole => Attempt::Done(Completion::Read(read, Ok(()))),
                Request::Append(_) if !was_cancelled && (is_whole || sync.is_err()) => {
                    Attempt::Done(Completion::Appended(sync.map_err(AppendError::Sync)))
                }
                request => Attempt::Unfinished(request),
            };
            self.done.push_back((context, attempt));
        }
    }

    pub fn poll(&mut self) -> Option<(RequestContext, Attempt)> {
        self.done.pop_front()
    }
}

impl Drop for FileOps {
    /// Leaks the buffers of operations under way, which the kernel may still use. There are none unless the shard has
    /// panicked.
    fn drop(&mut self) {
        self.ops.drain().for_each(std::mem::forget);
    }
}
