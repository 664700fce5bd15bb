//! Lends buffers against a budget that all connections share, and reuses them, so that an idle connection holds none.

const SMALLEST_BYTES: usize = 128;
/// Sizes double up to 64 KiB. A larger buffer is allocated to measure, which costs little beside filling it.
const SIZES: usize = 10;
/// Beyond this, returned buffers are freed.
const SPARE_BYTES_MAX: usize = 2 << 20;

#[derive(Default)]
pub struct Pool {
    lent_bytes: usize,
    spare_bytes: usize,
    spares: [Vec<Vec<u8>>; SIZES],
}

impl Pool {
    /// Makes room for `len` bytes in all, unless more than `budget_bytes` would then be lent.
    pub fn reserve(&mut self, buffer: &mut Vec<u8>, len: usize, budget_bytes: usize) -> bool {
        if len <= buffer.capacity() {
            return true;
        }
        let rounded = len.max(SMALLEST_BYTES).next_power_of_two();
        let spares = self.spares.get_mut(size_index(rounded));
        let capacity = if spares.is_some() { rounded } else { len.max(buffer.capacity() * 2) };
        if self.lent_bytes + capacity > budget_bytes {
            return false;
        }
        let spare = spares.and_then(Vec::pop).inspect(|spare| self.spare_bytes -= spare.capacity());
        let mut larger = spare.unwrap_or_else(|| Vec::with_capacity(capacity));
        self.lent_bytes += larger.capacity();
        larger.extend_from_slice(buffer);
        self.give_back(std::mem::replace(buffer, larger));
        true
    }

    pub fn give_back(&mut self, mut buffer: Vec<u8>) {
        let capacity = buffer.capacity();
        self.lent_bytes -= capacity;
        if capacity.is_power_of_two()
            && self.spare_bytes + capacity <= SPARE_BYTES_MAX
            && let Some(spares) = self.spares.get_mut(size_index(capacity))
        {
            buffer.clear();
            self.spare_bytes += capacity;
            spares.push(buffer);
        }
    }

    pub fn lent_bytes(&self) -> usize {
        self.lent_bytes
    }
}

fn size_index(capacity: usize) -> usize {
    (capacity / SMALLEST_BYTES).ilog2() as usize
}
