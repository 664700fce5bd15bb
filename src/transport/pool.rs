//! Buffers that a shard's codecs borrow, so that a busy codec allocates nothing and an idle one holds nothing.

/// The minimum capacity of each size class: a short message, a whole TLS record, and a batch, which grows as needed.
const CLASS_BYTES: [usize; 3] = [1 << 10, 20 << 10, 128 << 10];
/// The most spare memory that each class keeps. A buffer that is returned beyond that is freed.
const SPARE_BYTES_MAX: usize = 16 << 20;

#[derive(Default)]
pub struct BufferPool {
    buffers: [Vec<Vec<u8>>; CLASS_BYTES.len()],
    bytes: [usize; CLASS_BYTES.len()],
}

impl BufferPool {
    /// Returns an empty buffer of the size class for `len` bytes.
    pub fn take(&mut self, len: usize) -> Vec<u8> {
        let class = CLASS_BYTES.iter().position(|&size| len <= size).unwrap_or(CLASS_BYTES.len() - 1);
        let Some(spare) = self.buffers[class].pop() else { return Vec::with_capacity(len.max(CLASS_BYTES[class])) };
        self.bytes[class] -= spare.capacity();
        spare
    }

    /// Takes back the memory of `buffer`, and leaves it empty.
    pub fn give(&mut self, buffer: &mut Vec<u8>) {
        let mut buffer = std::mem::take(buffer);
        if let Some(class) = CLASS_BYTES.iter().rposition(|&size| buffer.capacity() >= size)
            && self.bytes[class] + buffer.capacity() <= SPARE_BYTES_MAX
        {
            buffer.clear();
            self.bytes[class] += buffer.capacity();
            self.buffers[class].push(buffer);
        }
    }
}
