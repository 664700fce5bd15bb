//! Decompresses a block of S2, which is Snappy with one more operation: a copy that repeats the last offset. Any input
//! gives its bytes or `None`. The `snap` crate writes blocks that are S2 too, but refuses that operation.

/// The most that a block holds.
pub const BLOCK_BYTES_MAX: usize = 4 << 20;
/// A length is at most this many bytes, of seven bits each.
const LENGTH_BYTES_MAX: usize = 5;

/// Returns the length that a block claims to decompress to, and its operations.
pub fn split_len(block: &[u8]) -> Option<(usize, &[u8])> {
    let last = block.iter().take(LENGTH_BYTES_MAX).position(|&byte| byte < 0x80)?;
    let (digits, operations) = block.split_at(last + 1);
    let len = digits.iter().rev().fold(0, |sum, &byte| sum << 7 | u64::from(byte & 0x7f));
    Some((len.try_into().ok()?, operations))
}

/// Appends the block's bytes. After a `None`, some of them may be there.
pub fn decompress(block: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let (len, mut rest) = split_len(block).filter(|&(len, _)| len <= BLOCK_BYTES_MAX)?;
    let start = out.len();
    let mut offset = 0;
    let end = start + len;
    out.reserve(len);
    while let Some(&tag) = rest.split_off_first() {
        let mut number = |bytes: usize| {
            rest.split_off(..bytes).map(|it| it.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
        };
        let high = usize::from(tag >> 2);
        let len = match tag & 3 {
            0 => {
                let len = if high < 60 { high } else { number(high - 59)? } + 1;
                out.extend_from_slice(rest.split_off(..len).filter(|_| len <= end - out.len())?);
                continue;
            }
            1 => match ((high >> 3) << 8 | number(1)?, high & 7) {
                (0, 5) => number(1)? + 8,
                (0, 6) => number(2)? + 260,
                (0, 7) => number(3)? + 65_540,
                (0, len) => len + 4,
                (near, len) => {
                    offset = near;
                    len + 4
                }
            },
            kind => {
                offset = number(if kind == 2 { 2 } else { 4 })?;
                high + 1
            }
        };
        if offset == 0 || offset > out.len() - start || len > end - out.len() {
            return None;
        }
        // A copy may be longer than its offset, and then repeats itself.
        let (source, target) = (out.len() - offset, out.len() + len);
        while out.len() < target {
            out.extend_from_within(source..source + (target - out.len()).min(out.len() - source));
        }
    }
    (out.len() == end).then_some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decompressed(len: usize, operations: &[u8]) -> Option<Vec<u8>> {
        let mut block = vec![len as u8 | 0x80, (len >> 7) as u8 | 0x80, (len >> 14) as u8];
        let mut out = b"earlier".to_vec();
        block.extend(operations);
        decompress(&block, &mut out).map(|()| out.split_off(7))
    }

    #[test]
    fn a_repeat_of_each_length_uses_the_last_offset() {
        let repeats: [(&[u8], usize); 4] =
            [(&[0x09, 0], 6), (&[0x15, 0, 2], 10), (&[0x19, 0, 2, 1], 518), (&[0x1d, 0, 2, 0, 1], 131_078)];
        for (repeat, len) in repeats {
            let operations = [&[0x04, b'a', b'b', 0x01, 2], repeat].concat();
            assert_eq!(decompressed(6 + len, &operations), Some(b"ab".repeat(3 + len / 2)));
        }
    }

    #[test]
    fn a_copy_stays_within_its_block() {
        assert_eq!(decompressed(5, &[0x00, b'a', 0x01, 1]), Some(b"aaaaa".to_vec()));
        for operations in [&[0x00, b'a', 0x01, 2][..], &[0x00, b'a', 0x01, 0], &[0x00, b'a', 0x05, 1], &[0x00, b'a']] {
            assert_eq!(decompressed(5, operations), None, "{operations:?}");
        }
    }
}
