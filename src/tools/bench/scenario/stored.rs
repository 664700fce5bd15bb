//! How much a JetStream scenario stores.

use super::{Kind, Scenario, Storage};

/// What a stored message is taken to need beside its payload and the prefix: the rest of its subject, and its record.
const RECORD_OVERHEAD_BYTES: usize = 64;
/// What stands in place of the prefix in a bucket's subjects.
const BUCKET_PREFIX_BYTES: usize = "$KV.bench".len();
/// What its id adds to that.
const ID_OVERHEAD_BYTES: usize = 56;
/// What a header block takes beside its fields.
const HEADERS_OVERHEAD_BYTES: usize = 16;

impl Scenario {
    /// An estimate, on the high side, of the space that the mean message takes.
    fn record_bytes(&self) -> u64 {
        let prefix_bytes = if self.kind.is_key_value() { BUCKET_PREFIX_BYTES } else { self.prefix.len() };
        let headers_bytes =
            self.headers.fields().len() + usize::from(!self.headers.is_empty()) * HEADERS_OVERHEAD_BYTES;
        let id_bytes = usize::from(self.ids) * ID_OVERHEAD_BYTES;
        (self.mean_size() + prefix_bytes + RECORD_OVERHEAD_BYTES + headers_bytes + id_bytes) as u64
    }

    /// How many messages fit in `store_max`. Reply subjects and ids number them in 32 bits.
    pub fn messages_max(&self) -> u64 {
        (self.store_max.0 as u64 / self.record_bytes()).min(u32::MAX.into())
    }

    /// What the streams together are filled with before the measurement.
    pub fn messages_filled(&self) -> u64 {
        match self.kind {
            Kind::Put | Kind::Get => self.subjects as u64 * self.streams as u64,
            Kind::Consume | Kind::Restart => self.messages,
            Kind::PubSub | Kind::Request | Kind::Idle | Kind::Publish | Kind::Deliver => 0,
        }
    }

    /// The disk space that one run may need.
    pub fn stored_bytes_max(&self) -> u64 {
        match self.kind {
            _ if self.storage == Storage::Memory => 0,
            Kind::PubSub | Kind::Request | Kind::Idle => 0,
            Kind::Publish | Kind::Deliver | Kind::Put => self.store_max.0 as u64,
            Kind::Consume | Kind::Restart | Kind::Get => self.messages_filled() * self.record_bytes(),
        }
    }
}
