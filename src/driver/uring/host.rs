//! The glommio executor that hosts a shard and parks it when it is idle. Every use of glommio is in this file.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use glommio::io::BufferedFile;
use glommio::{GlommioError, LocalExecutor, LocalExecutorBuilder, Placement, ReactorErrorKind};

/// The executor's three rings are barely used, and their pages count as locked memory, so they are small.
const RING_DEPTH: usize = 16;
/// Enough locked memory for the executor's rings.
pub const LOCKED_BYTES: usize = 32 << 10;

pub struct Executor(LocalExecutor);

impl Executor {
    /// Call before pinning the thread, or the executor's helper thread would share the shard's CPU. corelay pins the
    /// thread itself, because glommio's pinning ignores cpusets.
    pub fn new() -> io::Result<Self> {
        let builder = LocalExecutorBuilder::new(Placement::Unbound).io_memory(0).ring_depth(RING_DEPTH);
        builder.make().map(Self).map_err(|error| match error {
            GlommioError::ReactorError(ReactorErrorKind::MemLockLimit(..)) => {
                io::Error::from_raw_os_error(libc::ENOMEM)
            }
            other => other.into(),
        })
    }

    pub fn run(&self, task: impl Future<Output = ()>) {
        self.0.run(task);
    }
}

/// An eventfd that a task can wait for. It must be made and dropped inside the executor.
pub struct Signal {
    file: Rc<BufferedFile>,
    /// The read is kept when a wait times out. Glommio cancels a dropped read only later, and until then it could
    /// swallow the write that the next wait depends on.
    read: Option<Pin<Box<dyn Future<Output = ()>>>>,
}

impl Signal {
    /// The eventfd must be a blocking one.
    pub fn new(eventfd: OwnedFd) -> Self {
        // SAFETY: the descriptor is open, and the file becomes its only owner.
        Self { file: Rc::new(unsafe { BufferedFile::from_raw_fd(eventfd.into_raw_fd()) }), read: None }
    }

    /// Returns once the eventfd has been written, at the timeout, or earlier.
    pub async fn wait(&mut self, timeout: Duration) {
        let file = Rc::clone(&self.file);
        let read =
            self.read.get_or_insert_with(|| Box::pin(async move { _ = file.read_at(0, size_of::<u64>()).await }));
        let finished = async {
            read.await;
            Ok(())
        };
        if glommio::timer::timeout(timeout, finished).await.is_ok() {
            self.read = None;
        }
    }

    pub async fn close(self) {
        drop(self.read);
        if let Some(file) = Rc::into_inner(self.file) {
            _ = file.close().await;
        }
    }
}
