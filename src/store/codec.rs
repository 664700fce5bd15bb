//! Variable-length integers and byte strings, as indexes, notes and checkpoints hold them.

/// Appends encoded values to a buffer.
pub trait Put {
    /// Appends a varint: seven bits to a byte, lowest first, with the top bit set if more bytes follow.
    fn put(&mut self, number: u64);

    /// Appends a zigzag varint, in which a small negative number is short too.
    #[inline]
    fn put_signed(&mut self, number: i64) {
        self.put((number << 1 ^ number >> 63) as u64);
    }

    /// Appends the length, and then the bytes.
    fn put_bytes(&mut self, bytes: &[u8]);
}

impl Put for Vec<u8> {
    #[inline]
    fn put(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.push(number as u8);
    }

    fn put_bytes(&mut self, bytes: &[u8]) {
        self.put(bytes.len() as u64);
        self.extend_from_slice(bytes);
    }
}

/// Reads values from the front of a buffer. A method returns `None` if its value is cut short or malformed.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn number(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = *self.0.split_off_first()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }

    /// Reads a number that must fit in `T`.
    #[inline]
    pub fn narrow<T: TryFrom<u64>>(&mut self) -> Option<T> {
        self.number()?.try_into().ok()
    }

    #[inline]
    pub fn signed(&mut self) -> Option<i64> {
        self.number().map(|number| (number >> 1) as i64 ^ -((number & 1) as i64))
    }

    pub fn bytes(&mut self) -> Option<&'a [u8]> {
        let len: usize = self.narrow()?;
        self.0.split_off(..len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_put_is_read_back_and_a_cut_is_noticed() {
        let mut buffer = Vec::new();
        [0, 127, 128, u64::MAX].into_iter().for_each(|number| buffer.put(number));
        [-1, i64::MIN, i64::MAX].into_iter().for_each(|number| buffer.put_signed(number));
        buffer.put_bytes(b"text");
        let mut reader = Reader(&buffer);
        assert_eq!([(); 4].map(|()| reader.number().unwrap()), [0, 127, 128, u64::MAX]);
        assert_eq!([(); 3].map(|()| reader.signed().unwrap()), [-1, i64::MIN, i64::MAX]);
        assert_eq!(Reader(&reader.0[..4]).bytes(), None);
        assert_eq!((reader.bytes(), reader.number()), (Some(&b"text"[..]), None));
    }
}
