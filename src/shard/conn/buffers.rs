//! Spare buffers, so that a busy connection allocates nothing and an idle one holds nothing.

/// The sizes of output chunks. Most turns write a connection one short message, and some write it a great deal.
const CHUNK_BYTES: [usize; 3] = [1 << 10, 8 << 10, 64 << 10];
/// Spare memory kept in chunks of each size, and again in growing buffers; what comes back beyond it is freed.
const SPARE_BYTES_MAX: usize = 16 << 20;

pub type Chunk = Box<[u8]>;

/// The most recently used buffer is lent first, because it is the likeliest to be in the cache.
#[derive(Default)]
pub struct Buffers {
    chunks: [Vec<Chunk>; CHUNK_BYTES.len()],
    vecs: Vec<Vec<u8>>,
    vec_bytes: usize,
}

impl Buffers {
    /// The smallest chunk that holds `bytes`, or else the largest.
    pub fn take_chunk(&mut self, bytes: usize) -> Chunk {
        let class = class_for(bytes);
        self.chunks[class].pop().unwrap_or_else(|| vec![0; CHUNK_BYTES[class]].into())
    }

    pub fn give_chunk(&mut self, chunk: Chunk) {
        let spare = &mut self.chunks[class_for(chunk.len())];
        if !chunk.is_empty() && spare.len() * chunk.len() < SPARE_BYTES_MAX {
            spare.push(chunk);
        }
    }

    /// An empty buffer that grows as needed.
    #[inline]
    pub fn take_vec(&mut self) -> Vec<u8> {
        let spare = self.vecs.pop().unwrap_or_default();
        self.vec_bytes -= spare.capacity();
        spare
    }

    #[inline]
    pub fn give_vec(&mut self, mut buffer: Vec<u8>) {
        if buffer.capacity() > 0 && self.vec_bytes + buffer.capacity() <= SPARE_BYTES_MAX {
            buffer.clear();
            self.vec_bytes += buffer.capacity();
            self.vecs.push(buffer);
        }
    }
}

fn class_for(bytes: usize) -> usize {
    CHUNK_BYTES.iter().position(|&size| bytes <= size).unwrap_or(CHUNK_BYTES.len() - 1)
}
